import { mapLazily } from '../../../common/json/json-chunks.ts';
import type { ChoiceEvent, LogprobEntry } from '../../../generation/generation.ts';
import { formatTokenLogprob } from '../logprobs.ts';
import { encodeReasoning, type Item } from './items.ts';
import { type DeclaredTool, getCustomToolInput } from './tool-list.ts';

export type OutputItem = Item & { id: string; status: string };
type EmitEvent = (type: string, fields: object) => void;

interface InProgressItem {
  readonly item: OutputItem;
  append(text: string, logprobs?: readonly LogprobEntry[]): void;
  finish(): void;
}

export interface OutputBuilderOptions {
  readonly responseId: string;
  readonly tools: readonly DeclaredTool[];
  readonly includesEncodedReasoning: boolean;
}

/** An item id contains its response id, so that an item reference can be resolved without an index. */
export function formatItemId(prefix: string, responseId: string, suffix: string | number): string {
  return `${responseId.replace('resp', prefix)}_${suffix}`;
}

export function getResponseId(id: string): string {
  return `resp_${id.split('_')[1]}`;
}

/** Builds a response's `output` from generation events. `items` always matches the events emitted so far. */
export class OutputBuilder {
  private readonly options: OutputBuilderOptions;
  private readonly emit: EmitEvent;
  readonly items: OutputItem[] = [];
  private currentItem?: InProgressItem;

  constructor(options: OutputBuilderOptions, emit: EmitEvent) {
    this.options = options;
    this.emit = emit;
  }

  handleEvent(event: Exclude<ChoiceEvent, { type: 'finished' }>): void {
    if (event.type === 'toolCall') {
      this.openToolCall(event.id, event.name);
    } else if (event.type === 'toolArguments') {
      this.currentItem!.append(event.json);
    } else if (event.type === 'reasoning') {
      if (event.text !== '') this.openTextItem('reasoning').append(event.text);
    } else if (event.text !== '' || (event.logprobs.length > 0 && this.currentItem?.item.type === 'message')) {
      this.openTextItem('message').append(event.text, event.logprobs);
    }
  }

  /** Returns the current item if it has this `type`, or else opens a new one. */
  openTextItem(type: 'message' | 'reasoning'): InProgressItem {
    if (this.currentItem?.item.type === type) return this.currentItem;
    const isMessage = type === 'message';
    const fields = isMessage ? { role: 'assistant' as const } : { summary: [] };
    const { item, emit } = this.addItem(
      isMessage ? 'msg' : 'rs',
      { type, ...fields, content: [] },
      { content_index: 0 },
    );
    const allLogprobs: LogprobEntry[] = [];
    const part = {
      type: isMessage ? 'output_text' : 'reasoning_text',
      text: '',
      annotations: isMessage ? [] : undefined,
      logprobs: (isMessage ? [] : undefined) as object | undefined,
    };
    item.content = [part];
    emit('content_part.added', { part });
    this.currentItem = {
      item,
      append(delta, logprobs = []) {
        part.text += delta;
        allLogprobs.push(...logprobs);
        if (isMessage) part.logprobs = mapLazily(allLogprobs, formatTokenLogprob);
        emit(`${part.type}.delta`, { delta, logprobs: part.logprobs && logprobs.map(formatTokenLogprob) });
      },
      finish: () => {
        if (!isMessage && this.options.includesEncodedReasoning) item.encrypted_content = encodeReasoning(part.text);
        emit(`${part.type}.done`, { text: part.text, logprobs: part.logprobs });
        emit('content_part.done', { part });
      },
    };
    return this.currentItem;
  }

  closeItem(status: 'completed' | 'incomplete'): void {
    if (!this.currentItem) return;
    const { item, finish } = this.currentItem;
    this.currentItem = undefined;
    finish();
    item.status = status;
    this.emit('output_item.done', { output_index: this.items.length - 1, item });
  }

  private openToolCall(id: string, calledName: string): void {
    const declaredTool = this.options.tools.find(({ tool }) => tool.name === calledName);
    const { name = calledName, namespace, isCustom } = declaredTool ?? {};
    const call = { call_id: `call_${id}`, name, namespace };
    if (isCustom) {
      const { item, emit } = this.addItem('ctc', { type: 'custom_tool_call', ...call, input: '' });
      let json = '';
      const finish = () => {
        item.input = getCustomToolInput(json);
        emit('custom_tool_call_input.delta', { delta: item.input });
        emit('custom_tool_call_input.done', { input: item.input });
      };
      this.currentItem = { item, append: (delta) => (json += delta), finish };
    } else {
      const { item, emit } = this.addItem('fc', { type: 'function_call', ...call, arguments: '' });
      const append = (delta: string) => {
        item.arguments += delta;
        emit('function_call_arguments.delta', { delta });
      };
      this.currentItem = {
        item,
        append,
        finish: () => emit('function_call_arguments.done', { name, arguments: item.arguments }),
      };
    }
  }

  /** Closes the current item and adds the next. The returned `emit` adds that item's id and indices to each event. */
  private addItem(idPrefix: string, fields: Item, indexFields?: object): { item: OutputItem; emit: EmitEvent } {
    this.closeItem('completed');
    const output_index = this.items.length;
    const item = {
      ...fields,
      id: formatItemId(idPrefix, this.options.responseId, output_index),
      status: 'in_progress',
    };
    this.items.push(item);
    this.emit('output_item.added', { output_index, item });
    return {
      item,
      emit: (type, eventFields) => this.emit(type, { item_id: item.id, output_index, ...indexFields, ...eventFields }),
    };
  }
}
