import { accumulateEvent, createCollectedChoice } from '../collect-generation.ts';
import type { ChoiceEvent, GenerationRequest } from '../generation.ts';

/** Buffers the events of one attempt that are not streamed to the client, until the attempt is validated. */
export class AttemptBuffer {
  readonly collected = createCollectedChoice();
  /** Once true, the attempt cannot be retried. */
  hasSentOutput = false;
  private readonly bufferedEvents: ChoiceEvent[] = [];
  private readonly streaming: GenerationRequest['streaming'];
  private readonly emit: (event: ChoiceEvent) => void;

  constructor(streaming: GenerationRequest['streaming'], emit: (event: ChoiceEvent) => void) {
    this.streaming = streaming;
    this.emit = emit;
  }

  push(event: ChoiceEvent): void {
    accumulateEvent(this.collected, event);
    const isStreamed =
      this.streaming !== undefined &&
      event.type !== 'finished' &&
      (this.streaming === 'all' || this.collected.toolCalls.length === 0);
    if (isStreamed) {
      this.hasSentOutput ||= !(event.type === 'text' && event.text === '' && event.logprobs.length === 0);
      this.emit(event);
    } else {
      this.bufferedEvents.push(event);
    }
  }

  flush(): void {
    for (const event of this.bufferedEvents.splice(0)) this.emit(event);
  }
}
