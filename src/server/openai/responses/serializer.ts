import type { Finish, Generation, GenerationEvent, Usage } from '../../../generation/generation.ts';
import type { ApiError } from '../../http/api-error.ts';
import type { ResponseSerializer } from '../../http/handle-generation.ts';
import { formatSseFrame, serializeSseFrame } from '../../http/sse.ts';
import { omitLogprobs } from './items.ts';
import { OutputBuilder } from './output-builder.ts';
import type { ResponsesBody } from './request.ts';
import { formatResponseUsage, type ResponseObject } from './response-object.ts';

/** The same events build the streaming and the non-streaming response, so the two cannot differ. */
export class ResponsesApiSerializer implements ResponseSerializer {
  private readonly body: ResponsesBody;
  private readonly response: ResponseObject;
  /** Runs before the final event is sent, so that the client's next request finds the response stored. */
  private readonly onComplete: (trace: Generation['trace']) => Promise<void>;
  readonly id: string;
  readonly isStreaming: boolean;
  private readonly output: OutputBuilder;
  /** The frames of each event that has been emitted and not yet sent in full. */
  private readonly unsentFrames: Iterable<string>[] = [];
  private sequenceNumber = 0;
  private sequenceNumberAtKeepAlive = 0;

  constructor(
    body: ResponsesBody,
    response: ResponseObject,
    onComplete: (trace: Generation['trace']) => Promise<void>,
  ) {
    this.body = body;
    this.response = response;
    this.onComplete = onComplete;
    this.id = response.id;
    this.isStreaming = body.stream === true;
    const includesEncodedReasoning = body.include?.includes('reasoning.encrypted_content') ?? false;
    const options = { responseId: response.id, tools: body.declaredTools, includesEncodedReasoning };
    this.output = new OutputBuilder(options, (type, fields) => this.emit(type, fields));
    response.output = this.output.items;
    const initialResponse = { ...response, output: [] };
    this.emit('created', { response: initialResponse });
    this.emit('in_progress', { response: initialResponse });
  }

  async serializeBody({ events, trace }: Generation): Promise<object> {
    for await (const event of events) this.handleEvent(event);
    await this.onComplete(trace);
    return this.response;
  }

  async *serializeStream({ events, trace }: Generation): AsyncIterable<string> {
    for (const chunk of this.takeFrames()) yield chunk;
    for await (const event of events) {
      this.handleEvent(event);
      for (const chunk of this.takeFrames()) yield chunk;
    }
    await this.onComplete(trace);
    this.emit(this.response.status, { response: this.response });
    for (const chunk of this.takeFrames()) yield chunk;
  }

  /** Codex's idle timer counts only real events. This one repeats the response, so it is sent only when idle. */
  formatKeepAliveFrame(): string {
    const isIdle = this.sequenceNumber === this.sequenceNumberAtKeepAlive && this.unsentFrames.length === 0;
    const frame = isIdle ? this.formatStatusFrame('in_progress') : '\n';
    this.sequenceNumberAtKeepAlive = this.sequenceNumber;
    return frame;
  }

  formatErrorFrame(error: ApiError): string {
    this.response.status = 'failed';
    this.response.error = { code: toResponseErrorCode(error), message: error.message };
    return this.formatStatusFrame('failed');
  }

  /** The complete stream of a request that was rejected before generation. */
  *serializeRejection(error: ApiError): Iterable<string> {
    yield* this.takeFrames();
    yield this.formatErrorFrame(error);
  }

  private handleEvent(event: GenerationEvent): void {
    if (event.type === 'finished') this.finishResponse(event.finish, event.usage);
    else if (event.type === 'reasoning' && this.body.include_reasoning === false) return;
    else if (event.type !== 'started') this.output.handleEvent(event);
  }

  private finishResponse({ reason }: Finish, usage: Usage): void {
    const { output, response } = this;
    const isPrewarm = this.body.prompt_cache_options?.prewarm === true;
    if (output.items.length === 0 && !isPrewarm) output.openTextItem('message');
    response.status = reason === 'length' && !isPrewarm ? 'incomplete' : 'completed';
    output.closeItem(response.status);
    if (response.status === 'incomplete') response.incomplete_details = { reason: 'max_output_tokens' };
    response.usage = formatResponseUsage(usage);
  }

  private emit(name: string, fields: object): void {
    if (!this.isStreaming) return;
    const event = this.createEvent(name, fields);
    // Later events mutate the object in an `.added` event, so it is serialized now. The others can be lazy.
    const isSnapshot = name.endsWith('.added');
    this.unsentFrames.push(isSnapshot ? [formatSseFrame(event, event.type)] : serializeSseFrame(event, event.type));
  }

  /** Serialized synchronously, so it omits the logprobs, whose size has no practical bound. */
  private formatStatusFrame(name: 'in_progress' | 'failed'): string {
    const event = this.createEvent(name, {
      response: { ...this.response, output: this.response.output.map(omitLogprobs) },
    });
    return [...serializeSseFrame(event, event.type)].join('');
  }

  private createEvent(name: string, fields: object) {
    return { type: `response.${name}`, sequence_number: this.sequenceNumber++, ...fields };
  }

  private *takeFrames(): Iterable<string> {
    for (; this.unsentFrames.length > 0; this.unsentFrames.shift()) yield* this.unsentFrames[0]!;
  }
}

/** The codes of the SDK's `ResponseError`, plus `context_length_exceeded`, which OpenAI sends and Codex matches. */
function toResponseErrorCode({ status, code }: ApiError): string {
  if (code === 'context_length_exceeded') return code;
  return status >= 500 ? 'server_error' : status === 429 ? 'rate_limit_exceeded' : 'invalid_prompt';
}
