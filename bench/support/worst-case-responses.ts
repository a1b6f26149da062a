// Requests whose responses are expensive to build and serialize. At scale 1, each is near a limit in docs/limits.md.
import type { WorstCaseRequest } from './worst-case-requests.ts';

export function createLargeResponseRequests(scale: number): WorstCaseRequest[] {
  const scaleCount = (count: number) => Math.ceil(count * scale);
  const createPrompt = (tokenCount: number) => ' a'.repeat(scaleCount(tokenCount));
  const messages = [{ role: 'user', content: 'Hi' }];
  const include = ['message.output_text.logprobs'];
  const cases: [name: string, route: string, body: object][] = [
    ['an echo for each choice', 'completions', { prompt: createPrompt(250_000), echo: true, n: 128, max_tokens: 1 }],
    ['an echo of token ids', 'completions', { prompt: Array(scaleCount(250_000)).fill(999), echo: true }],
    ['an echo with top logprobs', 'completions', { prompt: createPrompt(49_000), echo: true, logprobs: 20 }],
    ['a long echo with logprobs', 'completions', { prompt: createPrompt(250_000), echo: true, logprobs: 1, n: 2 }],
    ['many choices', 'chat/completions', { messages, n: 128, max_tokens: scaleCount(2000) }],
    [
      'chat logprobs',
      'chat/completions',
      { messages, logprobs: true, top_logprobs: 20, max_tokens: scaleCount(49_000) },
    ],
    [
      'response logprobs',
      'responses',
      { input: 'Hi', include, top_logprobs: 20, max_output_tokens: scaleCount(49_000) },
    ],
  ];
  return cases.flatMap(([name, route, body]) =>
    [false, true].map((stream) => ({
      name: `a ${stream ? 'streaming' : 'non-streaming'} response with ${name}`,
      path: `/v1/${route}`,
      createBody: () => JSON.stringify({ ...body, stream, ignore_eos: true }),
    })),
  );
}
