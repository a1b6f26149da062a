import { expect, it } from 'vitest';
import { createChat, createTestEncoder, createUserMessage } from '../../../support/tokenizer/fixtures.ts';

const parameters = {
  type: 'object',
  properties: { city: { type: 'string', description: 'A city' } },
  additionalProperties: false,
};
const tools = ['weather', 'clock'].map((name) => ({
  type: 'function',
  function: { name, description: 'Reads', parameters },
}));

it.each([
  ['name', ''],
  ['description', ' {{ f.description }}'],
  ["parameter's description", ' {{ f.description }} {{ f.parameters.properties.city.description }}'],
  ["schema's type", ' {{ f.description }} {{ f.parameters.type | upper }}'],
])('locates the end of a tool that the template renders only up to its %s', (_, fields) => {
  const toolList = `{% for tool in tools or [] %}{% set f = tool.function %}{{ f.name }}${fields};{% endfor %}`;
  const { encoder } = createTestEncoder('qwen3', { template: `${toolList}{{ messages[0].content }}` });
  const chat = { ...createChat(createUserMessage('Hi')), tools };
  const { text, offsets } = encoder.template.render(chat, [{ tool: 0 }, { tool: 1 }, { message: 0 }]);
  expect(offsets).toEqual([text.indexOf(';'), text.lastIndexOf(';'), text.length]);
});
