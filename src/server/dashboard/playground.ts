import type { Explanation } from '../../observability/explain/explanation.ts';
import { type ChatRequest, ChatTurn } from './chat-turn.ts';
import { getElement } from './dom.ts';

const getInput = (id: string) => getElement<HTMLInputElement>(id);

function getFirstSeenNote(earlierTurnCount: number, hasNewPreamble: boolean): string {
  if (earlierTurnCount === 0) return 'This prompt is new, so it was computed. The next turn can reuse it.';
  return hasNewPreamble
    ? 'The start of the prompt changed since the last turn, so everything after the change was computed again.'
    : 'The earlier turns were not cached: the server has restarted, or its cache was cleared or is off.';
}

/** A multi-turn chat. The conversation exists only in this tab. */
export class Playground {
  private readonly messageInput = getInput('user-message');
  private turns: ChatTurn[] = [];
  /** The settings that determined the start of the last prompt. */
  private lastPreamble?: string;
  /** Defined while a reply is streaming. */
  private abortController?: AbortController;

  constructor() {
    const form = getElement<HTMLFormElement>('chat-form');
    form.addEventListener('submit', (event) => {
      event.preventDefault();
      if (!this.abortController && this.messageInput.value.trim() !== '') void this.sendMessage();
    });
    this.messageInput.addEventListener('keydown', (event) => {
      if (event.key !== 'Enter' || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      form.requestSubmit();
    });
    form.addEventListener('keydown', ({ key }) => key === 'Escape' && this.abortController?.abort());
    // The browser cannot report an invalid field inside a closed <details>.
    const settings = getElement<HTMLDetailsElement>('chat-settings');
    settings.addEventListener('invalid', () => settings.setAttribute('open', ''), { capture: true });
    getElement('stop').addEventListener('click', () => this.abortController?.abort());
    getElement('clear').addEventListener('click', () => this.clear());
  }

  /** Replaces each turn's explanation, whose excerpt quotes a prompt that the server may have deleted. */
  updateExplanations(update: (explanation: Explanation) => Explanation): void {
    for (const turn of this.turns) turn.updateExplanation(update);
  }

  private clear(): void {
    this.abortController?.abort();
    this.turns = [];
    getElement('chat').replaceChildren();
    this.renderControls();
  }

  private async sendMessage(): Promise<void> {
    const { value: message } = this.messageInput;
    const turn = new ChatTurn(message, this.buildRequest(message));
    this.turns.push(turn);
    this.messageInput.value = '';
    getElement('chat').append(turn.element);
    getElement('chat-scroller').scrollTop = 0;
    this.abortController = new AbortController();
    this.renderControls();
    await turn.streamReply(this.abortController.signal);
    this.abortController = undefined;
    if (!turn.reply && this.turns.includes(turn)) this.messageInput.value ||= message;
    this.renderControls();
    await turn.loadExplanation();
  }

  private buildRequest(message: string): ChatRequest {
    const timestamp = getInput('prepend-timestamp').checked ? `The time is ${new Date().toISOString()}.\n` : '';
    const system = timestamp + getInput('system').value;
    const history = this.turns.flatMap(({ message, reply }) => (reply ? { message, reply } : []));
    const temperature = getInput('temperature').valueAsNumber;
    const sampling = {
      max_tokens: getInput('max-tokens').valueAsNumber,
      temperature: Number.isNaN(temperature) ? undefined : temperature,
    };
    const preamble = `${getInput('raw').checked} ${system}`;
    const firstSeenNote = getFirstSeenNote(history.length, preamble !== this.lastPreamble);
    this.lastPreamble = preamble;
    if (getInput('raw').checked) {
      const lines = [system, ...history.map(({ message, reply }) => message + reply.content), message];
      return { path: 'v1/completions', input: { prompt: lines.filter(Boolean).join('\n') }, sampling, firstSeenNote };
    }
    const messages = [
      ...(system ? [{ role: 'system', content: system }] : []),
      ...history.flatMap(({ message, reply }) => [
        { role: 'user', content: message },
        { role: 'assistant', content: reply.content, reasoning_content: reply.reasoning || undefined },
      ]),
      { role: 'user', content: message },
    ];
    return { path: 'v1/chat/completions', input: { messages }, sampling, firstSeenNote };
  }

  private renderControls(): void {
    const isStreaming = this.abortController !== undefined;
    const visibility = { send: !isStreaming, stop: isStreaming, clear: this.turns.length > 0 };
    for (const [id, isVisible] of Object.entries(visibility)) {
      if (!isVisible && document.activeElement?.id === id) this.messageInput.focus();
      getElement(id).hidden = !isVisible;
    }
  }
}
