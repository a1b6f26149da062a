// Seeded content for chat requests.

export const createSystemMessage = (content: string) => ({ role: 'system' as const, content });
export const createUserMessage = (content: string) => ({ role: 'user' as const, content });
export const createAssistantMessage = (content: string) => ({ role: 'assistant' as const, content });

const WORDS = `the of and to in is that for with as on by it are from or an be this at not which can have
  order refund parcel invoice account delivery warranty battery screen cable printer network password address payment
  customer support manager policy request service product return damaged missing late early every before after within
  check replace contact confirm explain provide update cancel repair measure deliver receive require include report
  north river garden engine winter market bridge letter window silver orange quiet simple careful recent usual`.split(
  /\s+/,
);

/** Returns generators of pseudorandom integers, text and tool definitions that share one seeded state. */
export function createContentGenerator(seed: number) {
  let state = seed;
  function sampleInteger(limit: number): number {
    state = (Math.imul(state, 1664525) + 1013904223) >>> 0;
    return Math.floor((state / 2 ** 32) * limit);
  }
  const generateSentence = () =>
    `${Array.from({ length: 6 + sampleInteger(9) }, () => WORDS[sampleInteger(WORDS.length)]).join(' ')}.`;
  function generateProse(minLength: number): string {
    let text = generateSentence();
    while (text.length < minLength) text += (sampleInteger(4) === 0 ? '\n' : ' ') + generateSentence();
    return text;
  }
  const generateTool = (name: string) => ({
    type: 'function',
    function: {
      name,
      description: generateProse(150),
      parameters: { type: 'object', properties: { path: { type: 'string' } } },
    },
  });
  return { sampleInteger, generateProse, generateTool, generateQuestion: () => generateSentence().replace(/\.$/, '?') };
}
