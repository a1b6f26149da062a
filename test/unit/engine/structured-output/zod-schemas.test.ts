import { expect, it } from 'vitest';
import { z } from 'zod';
import { acceptsText, compileSchema, sampleOutputs } from '../../../support/grammar/schema-sampling.ts';

const Tree = z.object({
  label: z.enum(['a', 'b']),
  get children() {
    return z.array(Tree).max(1);
  },
});
const Shape = z.discriminatedUnion('kind', [
  z.object({ kind: z.literal('circle'), radius: z.number().positive() }),
  z.object({ kind: z.literal('point') }),
]);

it.each([
  ['email', z.email().max(30), 'ada@example.com'],
  ['uuidv4', z.uuidv4(), '123e4567-e89b-42d3-a456-426614174000'],
  ['hostname', z.hostname(), 'example.com'],
  ['datetime', z.iso.datetime({ offset: true }), '2024-02-29T10:00:00+01:00'],
  ['duration', z.iso.duration(), 'P1DT2H'],
  ['cidrv4', z.cidrv4(), '10.0.0.0/8'],
  ['emoji', z.emoji(), '😀'],
  ['affixes', z.string().startsWith('a-').includes('q').endsWith('.z').max(12), 'a-1q2.z'],
  ['price', z.number().multipleOf(0.01).positive().max(100), 19.99],
  ['enum-keyed record', z.record(z.enum(['a', 'b']), z.int32()), { a: 1, b: -2 }],
  ['partial record', z.partialRecord(z.enum(['a', 'b']), z.boolean()), { b: true }],
  ['tuple', z.tuple([z.int(), z.boolean()]).rest(z.null()), [1, true, null]],
  ['discriminated union', Shape.nullable(), { kind: 'circle', radius: 0.5 }],
  ['recursion', Tree, { label: 'a', children: [{ label: 'b', children: [] }] }],
])("generates only output that Zod's %s schema accepts", (_name, type, value) => {
  for (const target of ['draft-2020-12', 'draft-7']) {
    const grammar = compileSchema(z.toJSONSchema(type, { target }));
    expect(acceptsText(grammar, JSON.stringify(value))).toBe(true);
    const outputs = sampleOutputs(grammar, 5);
    expect(outputs).not.toEqual([]);
    expect(outputs.filter((output) => !type.safeParse(JSON.parse(output)).success)).toEqual([]);
  }
});
