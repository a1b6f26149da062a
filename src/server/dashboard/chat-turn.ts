import { formatCount, formatMs, pluralize } from '../../common/format.ts';
import type { Explanation } from '../../observability/explain/explanation.ts';
import { getJson, HttpError, postJson, postStream } from './api-client.ts';
import { createDiv, createElement, createSpan, setChildren } from './dom.ts';
import { createDiagnosis, createReasonBadge, createReuseBar } from './request-detail.ts';
import { getTtftMs } from './request-history.ts';
import { getCommonPrefixLength } from './text-format.ts';

/** Bypasses the response caches, since a cached response would not exercise the prefix cache. */
const HEADERS = { 'cache-control': 'no-cache', 'x-feature': 'playground' };
/** A stopped request has no explanation until the server has noticed the disconnect. */
const EXPLANATION_RETRY_DELAYS_MS = [50, 200, 1000, 3000];

export interface ChatRequest {
  readonly path: string;
  /** The fields that `/tokenize` accepts too. */
  readonly input: object;
  /** What explains a miss that the server reports as `first_seen`. */
  readonly firstSeenNote: string;
  readonly sampling: { readonly max_tokens: number; readonly temperature?: number };
}

interface CompletionChunk {
  readonly id: string;
  readonly choices: readonly {
    readonly text?: string;
    readonly delta?: { readonly content?: string | null; readonly reasoning_content?: string };
    readonly finish_reason: string | null;
  }[];
  readonly usage?: { readonly completion_tokens: number } | null;
}

/** One message of the playground, its streamed reply and its cache reuse. */
export class ChatTurn {
  readonly message: string;
  readonly element: HTMLElement;
  /** Undefined if the request failed or was stopped before any output. Later prompts then omit this turn. */
  reply?: { readonly content: string; readonly reasoning: string };
  private readonly request: ChatRequest;
  private readonly reasoningText = new Text();
  private readonly contentText = new Text();
  private readonly reasoning = createDisclosure('reasoning', 'Reasoning', createDiv('', this.reasoningText));
  private readonly notice = createElement('p', 'notice');
  private readonly reuse = createDiv('turn-reuse');
  private responseId?: string;
  private explanation?: Explanation;

  constructor(message: string, request: ChatRequest) {
    this.message = message;
    this.request = request;
    const [userText, completion] = [createDiv('user-text', message), createDiv('completion', this.contentText)];
    userText.dir = completion.dir = 'auto';
    this.reasoning.hidden = true;
    this.element = createDiv('turn', userText, this.reasoning, completion, this.notice, this.reuse);
  }

  /** Never rejects: a failure is shown in the turn. */
  async streamReply(signal: AbortSignal): Promise<void> {
    const getOutput = () => ({ content: this.contentText.data, reasoning: this.reasoningText.data });
    // Screen readers then announce the reply once, instead of at each token.
    this.element.ariaBusy = 'true';
    try {
      setChildren(this.notice, await this.readStream(signal));
      this.reply = getOutput();
    } catch (error) {
      if (signal.aborted && this.contentText.length + this.reasoningText.length > 0) this.reply = getOutput();
      this.notice.classList.toggle('error', !signal.aborted);
      setChildren(this.notice, signal.aborted ? 'Stopped.' : (error as Error).message);
    }
    this.element.ariaBusy = null;
  }

  /** Unlike the response's `usage`, an explanation is exact under `--usage vendor` too. */
  async loadExplanation(): Promise<void> {
    if (!this.reply || this.responseId === undefined) return;
    try {
      this.renderReuse(await fetchExplanation(this.responseId));
    } catch (error) {
      setChildren(this.reuse, createSpan('muted', `This turn's reuse is unknown. ${(error as Error).message}`));
    }
  }

  updateExplanation(update: (explanation: Explanation) => Explanation): void {
    const explanation = this.explanation?.divergence && update(this.explanation);
    if (explanation && explanation !== this.explanation) this.renderReuse(explanation);
  }

  /** Resolves to a notice if the reply is truncated or empty. */
  private async readStream(signal: AbortSignal): Promise<string | undefined> {
    const { path, input, sampling } = this.request;
    const body = { ...input, ...sampling, stream: true, stream_options: { include_usage: true } };
    let isTruncated = false;
    let outputTokens = 0;
    for await (const { id, choices, usage } of postStream<CompletionChunk>(path, body, { headers: HEADERS, signal })) {
      const [choice] = choices;
      this.responseId = id;
      this.appendOutput(choice?.delta?.reasoning_content ?? '', choice?.text ?? choice?.delta?.content ?? '');
      isTruncated ||= choice?.finish_reason === 'length';
      outputTokens = usage?.completion_tokens ?? outputTokens;
    }
    if (!isTruncated) return this.contentText.length === 0 ? 'The reply is empty.' : undefined;
    const remedy =
      outputTokens < sampling.max_tokens
        ? 'The context is full, so clear the chat to continue.'
        : 'Raise "Max tokens" in the settings for longer replies.';
    return `Cut off after ${pluralize(outputTokens, 'token')}. ${remedy}`;
  }

  /** The reasoning is expanded from its first token until the content starts. */
  private appendOutput(reasoning: string, content: string): void {
    if (reasoning && this.reasoning.hidden) Object.assign(this.reasoning, { hidden: false, open: true });
    if (content && this.contentText.length === 0) this.reasoning.open = false;
    this.reasoningText.appendData(reasoning);
    this.contentText.appendData(content);
  }

  private renderReuse(explanation: Explanation): void {
    this.explanation = explanation;
    const { reused, prompt } = explanation.tokens;
    const transcript = createDiv('transcript prompt');
    const promptDisclosure = createDisclosure('', 'Prompt, with the reused part highlighted', transcript);
    promptDisclosure.addEventListener('toggle', () => {
      if (promptDisclosure.open && !transcript.querySelector('mark'))
        void renderPrompt(transcript, this.request, reused);
    });
    setChildren(
      this.reuse,
      createDiv(
        'result-summary',
        createReasonBadge(explanation),
        createSpan('', `${formatCount(reused)} of ${formatCount(prompt)} tokens reused`),
        createSpan('muted', `first token in ${formatMs(getTtftMs(explanation))}`),
      ),
      createReuseBar(explanation),
      explanation.reason === 'first_seen' && createSpan('muted', this.request.firstSeenNote),
      createDiagnosis(explanation),
      promptDisclosure,
    );
  }
}

function createDisclosure(className: string, summary: string, content: HTMLElement): HTMLDetailsElement {
  return createElement('details', className, createElement('summary', '', summary), content) as HTMLDetailsElement;
}

async function fetchExplanation(id: string, attemptIndex = 0): Promise<Explanation> {
  try {
    return await getJson(`cache/requests/${id}`);
  } catch (error) {
    const delayMs = EXPLANATION_RETRY_DELAYS_MS[attemptIndex];
    if (delayMs === undefined || !(error instanceof HttpError && error.status === 404)) throw error;
    await new Promise((resolve) => setTimeout(resolve, delayMs));
    return fetchExplanation(id, attemptIndex + 1);
  }
}

async function renderPrompt(container: HTMLElement, { input }: ChatRequest, reusedTokens: number): Promise<void> {
  try {
    const { tokens } = await postJson<{ tokens: number[] }>('tokenize', input);
    const [text, reusedText] = await Promise.all([detokenize(tokens), detokenize(tokens.slice(0, reusedTokens))]);
    const reusedLength = getCommonPrefixLength(text, reusedText);
    setChildren(
      container,
      createElement('mark', 'reused', text.slice(0, reusedLength)),
      createSpan('computed', text.slice(reusedLength)),
    );
  } catch (error) {
    setChildren(container, createSpan('error', (error as Error).message));
  }
}

async function detokenize(tokens: readonly number[]): Promise<string> {
  return (await postJson<{ prompt: string }>('detokenize', { tokens })).prompt;
}
