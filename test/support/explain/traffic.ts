// Seeded chat requests: pairs with a known cause of cache misses, and cache-friendly traffic.
import {
  createAssistantMessage,
  createContentGenerator,
  createSystemMessage,
  createUserMessage,
} from '../../../bench/support/chat-content.ts';

type ContentGenerator = ReturnType<typeof createContentGenerator>;

/** The content that both requests of a pair have in common. */
interface SharedContent {
  readonly systemPrompt: string;
  readonly documents: readonly string[];
  readonly turns: readonly string[];
  readonly tools: readonly object[];
}

/** Pairs of request bodies in which the second misses the cache, with the `cause` that should be reported. */
export function createCacheMissPairs(seed: number) {
  const { generateProse, generateQuestion, generateTool } = createContentGenerator(seed);
  const createPair = <Variant>(
    cause: string,
    buildBody: (content: SharedContent, variant: Variant) => object,
    ...variants: Variant[]
  ) => {
    const content = {
      systemPrompt: generateProse(900),
      documents: [1, 2, 3].map(() => generateProse(350)),
      turns: [1, 2, 3, 4, 5, 6].map(() => generateProse(250)),
    };
    const tools = ['read', 'write', 'search', 'remove'].map(generateTool);
    return { cause, bodies: variants.map((variant) => buildBody({ ...content, tools }, variant)) };
  };
  const buildChat = (...messages: object[]) => ({ messages: [...messages, createUserMessage(generateQuestion())] });
  const buildWithHeader = ({ systemPrompt }: SharedContent, header: string) =>
    buildChat(createSystemMessage(`${header}\n${systemPrompt}`));
  const toMessages = (turns: readonly string[]) =>
    turns.map((text, index) => (index % 2 ? createAssistantMessage : createUserMessage)(text));
  const buildWithTools = ({ systemPrompt, tools, turns }: SharedContent, order: number[]) => ({
    ...buildChat(createSystemMessage(systemPrompt), ...toMessages(turns)),
    tools: order.map((index) => tools[index]),
  });
  const buildSingleTurn = (systemPrompt: string, text: string) => ({
    messages: [createSystemMessage(systemPrompt), createUserMessage(text)],
  });
  return {
    'a timestamp': createPair('timestamp', buildWithHeader, 'Now: 2030-01-01T09:15:02Z', 'Now: 2030-01-01T09:15:47Z'),
    'a timestamp that a release added': createPair(
      'timestamp',
      buildWithHeader,
      'Be brief.',
      'Be brief.\nNow: 2030-01-01T09:15:02Z',
    ),
    'a date in words': createPair(
      'timestamp',
      buildWithHeader,
      'Today is Monday, March 4, 2030.',
      'Today is Tuesday, March 5, 2030.',
    ),
    'seconds since 1970': createPair('timestamp', buildWithHeader, 'time=1893489302', 'time=1893489347'),
    'a user name': createPair(
      'identifier',
      buildWithHeader,
      'You are helping Alice Moreau.',
      'You are helping Bob Okafor.',
    ),
    'a tier': createPair('identifier', buildWithHeader, 'Customer tier: gold', 'Customer tier: free'),
    'a session id': createPair(
      'identifier',
      buildWithHeader,
      'Session 0b9d6c1e-52aa-4d0c-9f3e-7c1d2e3f4a5b',
      'Session e41f77a0-1c2b-4e5d-8a9b-0c1d2e3f4a5b',
    ),
    'a request id': createPair('identifier', buildWithHeader, '[req_8f3Kq2]', '[req_Zt71mm]'),
    'the question first': createPair(
      'dynamic_first',
      ({ systemPrompt }, text) => ({ messages: [createUserMessage(`${text}\n\n${systemPrompt}`)] }),
      generateQuestion(),
      generateQuestion(),
    ),
    'the user message ahead of the system prompt': createPair(
      'dynamic_first',
      ({ systemPrompt }, text) => ({ messages: [createUserMessage(text), createSystemMessage(systemPrompt)] }),
      generateProse(500),
      generateProse(500),
    ),
    'one changed character': createPair(
      'other',
      ({ systemPrompt }, character) =>
        buildChat(createSystemMessage(`${systemPrompt.slice(0, 200)}${character}${systemPrompt.slice(200)}`)),
      ';',
      ',',
    ),
    'one more space': createPair('whitespace', buildWithHeader, 'Be brief.', 'Be brief. '),
    'Windows line endings': createPair(
      'whitespace',
      ({ systemPrompt }, lineEnding) =>
        buildChat(createSystemMessage(systemPrompt.replace(/ (\w+) /g, `${lineEnding}$1 `))),
      '\n',
      '\r\n',
    ),
    'reordered documents': createPair(
      'reordered',
      ({ systemPrompt, documents }, order) =>
        buildSingleTurn(
          systemPrompt,
          `${order.map((doc, rank) => `[${rank + 1}] ${documents[doc]}`).join('\n')}\n${generateQuestion()}`,
        ),
      [0, 1, 2],
      [2, 0, 1],
    ),
    'rotated examples': createPair(
      'reordered',
      ({ systemPrompt, turns }, offset) =>
        buildChat(
          createSystemMessage(systemPrompt),
          ...toMessages([...turns.slice(offset), ...turns.slice(0, offset)]),
        ),
      0,
      2,
    ),
    'a tool withheld': createPair('tools_changed', buildWithTools, [0, 1, 2, 3], [0, 2, 3]),
    'the last tool withheld': createPair('tools_changed', buildWithTools, [0, 1, 2, 3], [0, 1, 2]),
    'tools in another order': createPair('tools_changed', buildWithTools, [0, 1, 2, 3], [1, 0, 2, 3]),
    'an edited turn': createPair(
      'history_edited',
      ({ systemPrompt, turns }, text) =>
        buildChat(createSystemMessage(systemPrompt), ...toMessages(turns.with(1, text))),
      generateProse(200),
      '[removed]',
    ),
    'a sliding window': createPair(
      'history_edited',
      ({ systemPrompt, turns }, start) =>
        buildChat(createSystemMessage(systemPrompt), ...toMessages(turns.slice(start, start + 4))),
      0,
      2,
    ),
  };
}

/** Four interleaved conversations that share one system prompt. */
export function* generateChatTraffic(
  { generateProse, generateQuestion, sampleInteger }: ContentGenerator,
  requestCount: number,
) {
  const systemMessage = createSystemMessage(generateProse(600));
  const chats: object[][] = Array.from({ length: 4 }, () => [systemMessage]);
  for (let index = 0; index < requestCount; index++) {
    const messages = chats[sampleInteger(chats.length)]!;
    if (messages.length > 9) messages.length = 1;
    messages.push(createUserMessage(['Hello', 'Thanks!', generateQuestion(), generateProse(200)][sampleInteger(4)]!));
    yield { messages: [...messages] };
    messages.push(createAssistantMessage(generateProse(40 + sampleInteger(200))));
  }
}

/** Each request retrieves three of 40 documents, with skewed popularity, sorted by id. */
export function* generateRagTraffic(
  { generateProse, generateQuestion, sampleInteger }: ContentGenerator,
  requestCount: number,
) {
  const systemMessage = createSystemMessage(generateProse(600));
  const documents = Array.from(
    { length: 40 },
    (_, id) => `<doc id="${id}">\n${generateProse(300 + sampleInteger(300))}\n</doc>`,
  );
  for (let index = 0; index < requestCount; index++) {
    const ids = new Set<number>();
    while (ids.size < 3) ids.add(sampleInteger(1 + sampleInteger(40)));
    const context = [...ids].sort((a, b) => a - b).map((id) => documents[id]);
    yield {
      messages: [
        systemMessage,
        createUserMessage(`${context.join('\n')}\nAnswer from these alone.\nQuestion: ${generateQuestion()}`),
      ],
    };
  }
}

/** Runs of one agent on different tasks, which often read the same files. */
export function* generateAgentTraffic(
  { generateProse, generateQuestion, sampleInteger, generateTool }: ContentGenerator,
  requestCount: number,
) {
  const [systemMessage, tools] = [
    createSystemMessage(generateProse(500)),
    ['read', 'write', 'search'].map(generateTool),
  ];
  const files = Array.from({ length: 3 }, () => generateProse(500));
  let messages: object[] = [];
  for (let index = 0; index < requestCount; index++) {
    if (index % 5 === 0) messages = [systemMessage, createUserMessage(generateQuestion())];
    yield { messages: [...messages], tools };
    const [file, id] = [sampleInteger(files.length), `call_${index}`];
    const call = { id, type: 'function', function: { name: 'read', arguments: `{"path":"${file}.md"}` } };
    messages.push(
      { ...createAssistantMessage(''), tool_calls: [call] },
      { role: 'tool', tool_call_id: id, content: files[file] },
    );
  }
}
