// Four applications on one server. Their reference texts are pages of docs/.
import { readFileSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { resolvePackagePath } from '../../src/common/package-path.ts';

const QUESTIONS = [
  'How do I rotate a key without downtime?',
  'Can one team read the prompts of another?',
  'What happens when the pool is full?',
  'Do I need to change my client?',
  'Which flag should I set first?',
  'Is anything written to disk?',
  'Why was my second request faster?',
  'How long does a prefix stay cached?',
  'What does a retry cost me?',
];

interface Message {
  readonly role: string;
  readonly content: string;
}

type SendChat = (messages: Message[]) => Promise<Message>;

/** Sends the application's request number `turn`. `progress` runs from 0 to 1. */
type Application = (sendChat: SendChat, turn: number, progress: number) => Promise<unknown>;

/** Words `index * wordCount` to `(index + 1) * wordCount` of docs/`page`.md. */
function readExcerpt(page: string, index: number, wordCount: number): string {
  const prose = readFileSync(resolvePackagePath(`docs/${page}.md`), 'utf8').replace(
    /^[|#].*|```[^`]*```|[`*[]|\]\(.*?\)/gm,
    '',
  );
  return prose
    .trim()
    .split(/\s+/)
    .slice(index * wordCount, (index + 1) * wordCount)
    .join(' ');
}

const createSystemMessage = (content: string) => ({ role: 'system', content });
const createUserMessage = (content: string) => ({ role: 'user', content });
const createQuestion = (turn: number) => createUserMessage(QUESTIONS[turn % QUESTIONS.length]!);

function createApplications(): Record<string, Application> {
  const chats: Message[][] = [];
  return {
    async support(sendChat, turn) {
      const chatIndex = Math.floor(turn / 4);
      chats[chatIndex] ??= [
        createSystemMessage(`You are the help desk of a hosting company. ${readExcerpt('tenants', 0, 300)}`),
      ];
      chats[chatIndex].push(createQuestion(turn + chatIndex));
      chats[chatIndex].push(await sendChat(chats[chatIndex]));
    },
    /** Occasionally its retriever returns the same passages in another order. */
    search(sendChat, turn) {
      const order = turn % 6 === 4 ? [1, 0, 2] : [0, 1, 2];
      const documents = order.map((index) => readExcerpt('architecture', index + 3 * (Math.floor(turn / 6) % 2), 80));
      return sendChat([
        createSystemMessage('Answer from these passages only.'),
        createUserMessage(`${documents.join('\n\n')}\n\n${createQuestion(turn).content}`),
      ]);
    },
    /** Midway through the run, its system prompt starts with a timestamp. */
    triage(sendChat, turn, progress) {
      const time = progress > 0.4 && progress < 0.62 ? `Current time: ${new Date().toISOString()}\n` : '';
      return sendChat([
        createSystemMessage(`${time}Sort each ticket by urgency. ${readExcerpt('scheduling', 0, 280)}`),
        createQuestion(turn),
      ]);
    },
    /** One of its replicas has a template with a stray space. */
    onboarding(sendChat, turn) {
      const separator = turn % 7 === 6 ? '  ' : ' ';
      return sendChat([
        createSystemMessage(`Guide a new user.${separator}Be brief. ${readExcerpt('warming', 0, 170)}`),
        createQuestion(turn),
      ]);
    },
  };
}

async function postJson(url: string, body: object, headers?: Record<string, string>): Promise<unknown> {
  const jsonHeaders = { 'content-type': 'application/json', ...headers };
  const response = await fetch(url, { method: 'POST', headers: jsonHeaders, body: JSON.stringify(body) });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

/** A pin and a named cache. */
async function createLeases(url: string): Promise<void> {
  await postJson(`${url}/cache/pin`, { prompt: `The operator's handbook. ${readExcerpt('tiers', 0, 200)}` });
  const systemInstruction = { parts: [{ text: `Release notes. ${readExcerpt('eviction', 0, 150)}` }] };
  await postJson(`${url}/v1beta/cachedContents`, { model: 'models/any', ttl: '3600s', systemInstruction });
}

export async function sendTraffic(url: string, durationMs: number): Promise<void> {
  await createLeases(url);
  const startMs = performance.now();
  const getProgress = () => (performance.now() - startMs) / durationMs;
  const applications = createApplications();
  const turns: Record<string, number> = {};
  const schedule = ['support', 'triage', 'search', 'support', 'triage', 'onboarding'];
  for (let count = 0; getProgress() < 1; count++) {
    const feature = schedule[count % schedule.length]!;
    async function sendChat(messages: Message[]): Promise<Message> {
      const body = { messages, max_tokens: 16, seed: count };
      const response = await postJson(`${url}/v1/chat/completions`, body, { 'x-feature': feature });
      const { choices } = response as { choices: [{ message: Message }] };
      return { role: 'assistant', content: choices[0].message.content };
    }
    turns[feature] = (turns[feature] ?? -1) + 1;
    await Promise.all([applications[feature]!(sendChat, turns[feature], getProgress()), sleep(1000)]);
  }
}
