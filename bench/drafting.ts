// Decode speed on real weights with and without speculative decoding: node bench/drafting.ts [MODEL]
import { startServer } from '../src/server/start-server.ts';
import { StreamingClient } from '../src/tools/bench/index.ts';
import { computeMedian } from './support/timing.ts';

const OUTPUT_TOKENS = 128;
const ROUND_COUNT = 7;
const PROSE = `The harbour at Kessin silted up in the winter after the great storm. For six years the fishing boats
unloaded on the open beach, and the catch went inland by cart, two days late and often spoiled. The council twice voted
to dredge the channel and twice found that it could not pay. In the end the net makers, who had most to lose, lent the
town the money at no interest, on the condition that the new quay should carry no toll for as long as it stood. The work
took three summers. The quay is still there, and the boats still tie up for nothing, though few of their crews know why.`;
const CODE = `def summarise_orders(orders):
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        customer = order["customer"]
        amount = order["price"] * order["quantity"]
        if customer not in totals:
            totals[customer] = {"count": 0, "amount": 0.0}
        totals[customer]["count"] += 1
        totals[customer]["amount"] += amount
    ranked = sorted(totals.items(), key=lambda item: item[1]["amount"], reverse=True)
    for customer, figures in ranked:
        print(customer, figures["count"], round(figures["amount"], 2))
    return ranked`;
const TASKS: Record<string, { content: string; temperature?: number }> = {
  quoting: { content: `Repeat this passage word for word.\n\n${PROSE}` },
  'code editing': {
    content: `Rename the variable "totals" to "sums" and show the whole function.\n\n\`\`\`python\n${CODE}\n\`\`\``,
  },
  'no repetition': { content: 'Write a story about a lighthouse keeper.', temperature: 1 },
};

async function startVariant(speculation: boolean) {
  const server = await startServer({ model: process.argv[2], port: 0, speculation, runner: { kvTokens: 4096 } });
  return { server, client: new StreamingClient({ url: server.url, model: 'any' }) };
}

const [off, on] = await Promise.all([startVariant(false), startVariant(true)]);
const variants = { off, on };
const table: Record<string, object> = {};
for (const [name, { content, ...sampling }] of Object.entries(TASKS)) {
  const tokensPerSecond = { off: [] as number[], on: [] as number[] };
  for (let round = 0; round < ROUND_COUNT; round++) {
    const texts = new Set<string>();
    for (const variant of round % 2 ? (['on', 'off'] as const) : (['off', 'on'] as const)) {
      const { server, client } = variants[variant];
      // Otherwise, drafts could come from the previous round's cached output.
      await server.engine.resetCache();
      const fields = { seed: round, ignore_eos: false, ...sampling };
      const completion = await client.complete({ messages: [{ role: 'user', content }] }, OUTPUT_TOKENS, fields);
      const decodeMs = completion.latencyMs - completion.ttftMs;
      tokensPerSecond[variant].push((1000 * (completion.outputTokens - 1)) / decodeMs);
      texts.add(completion.text);
    }
    if (texts.size > 1) throw new Error(`Speculative decoding changed the output of "${name}" in round ${round}.`);
  }
  table[name] = {
    'tokens/s off': Math.round(computeMedian(tokensPerSecond.off)),
    'tokens/s on': Math.round(computeMedian(tokensPerSecond.on)),
    'median ratio': computeMedian(tokensPerSecond.on.map((rate, round) => rate / tokensPerSecond.off[round]!)).toFixed(
      3,
    ),
  };
}
await Promise.all([off, on].flatMap(({ client, server }) => [client.close(), server.close()]));
console.table(table);
