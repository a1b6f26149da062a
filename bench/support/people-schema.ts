// A schema with bounded strings, integers and a long array, and instances of it as a model would write them.

import { createArray } from './arrays.ts';

const FIRST_NAMES = 'Alice Bob Charlotte Dmitri Eve Farouk Grace Hiroshi Ingrid José Kwame Leila Mateo'.split(' ');
const LAST_NAMES = 'Johnson Okafor Nguyen Petrov Li Haddad Müller Tanaka Larsen García Mensah'.split(' ');
const CITIES = ['New York', 'San Francisco', 'Lagos', 'Rio de Janeiro', 'Paris', 'São Paulo', 'Kuala Lumpur', 'Oslo'];

const createObjectSchema = (properties: object) => ({
  type: 'object',
  properties,
  required: Object.keys(properties),
  additionalProperties: false,
});

export function createPeopleSchema(maxLength: number): object {
  const text = { type: 'string', maxLength };
  const items = createObjectSchema({ name: text, age: { type: 'integer' }, city: text });
  return createObjectSchema({ people: { type: 'array', items, minItems: 40 } });
}

export function createPeopleJson(personCount: number): string {
  const selectRandom = (texts: readonly string[]) => texts[Math.floor(Math.random() * texts.length)];
  const people = createArray(personCount, () => ({
    name: `${selectRandom(FIRST_NAMES)} ${selectRandom(LAST_NAMES)}`,
    age: 18 + Math.floor(Math.random() * 70),
    city: selectRandom(CITIES),
  }));
  return JSON.stringify({ people }, null, 2);
}
