import { yieldToEventLoop } from '../../common/threads/time-slices.ts';
import type { Generation, GenerationEvent } from '../../generation/generation.ts';
import { countLogprobs } from '../../generation/generation.ts';
import type { MemoryReservation } from './memory-reservation.ts';

/** The approximate heap overhead of appending to a string. */
const BYTES_PER_EVENT = 32;
/** The approximate heap size of a logprob. */
const BYTES_PER_LOGPROB = 128;
/** Events between yields to the event loop, since a replayed generation has all its events ready at once. */
const EVENTS_PER_SLICE = 1024;

/** Wraps a generation so that each event is charged to `memory`, for a consumer that accumulates the events. */
export function meterGeneration({ events, choiceCount, trace }: Generation, memory: MemoryReservation): Generation {
  return { events: meterEvents(events, memory), choiceCount, trace };
}

async function* meterEvents(events: Generation['events'], memory: MemoryReservation): Generation['events'] {
  let eventCount = 0;
  let previous: GenerationEvent | undefined;
  for await (const event of events) {
    // The choices of one prompt share the echo's `logprobs` array.
    const isShared = event.type === 'text' && previous?.type === 'text' && event.logprobs === previous.logprobs;
    memory.chargeResponse(BYTES_PER_EVENT + (isShared ? 0 : countPayloadBytes(event)));
    previous = event;
    yield event;
    if (++eventCount % EVENTS_PER_SLICE === 0) await yieldToEventLoop();
  }
}

function countPayloadBytes(event: GenerationEvent): number {
  if (event.type === 'toolArguments') return event.json.length;
  if (event.type === 'reasoning') return event.text.length;
  if (event.type !== 'text') return 0;
  return event.text.length + countLogprobs(event.logprobs) * BYTES_PER_LOGPROB;
}
