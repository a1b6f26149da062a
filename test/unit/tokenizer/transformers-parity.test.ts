import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { loadTokenizer } from '../../../src/tokenizer/tokenizer-client.ts';
import {
  CASES,
  defineParityTests,
  FAMILIES,
  getFixturePath,
  parseRecordedChat,
  readFixture,
} from '../../support/tokenizer/fixtures.ts';

describe.each(FAMILIES)('%s matches transformers', (family) => {
  const recorded = readFixture(family, 'recorded.json');
  let tokenizer;
  beforeAll(async () => {
    tokenizer = await loadTokenizer(getFixturePath(family), { templateDate: CASES.day });
  });
  afterAll(() => tokenizer.close());

  defineParityTests(() => tokenizer, recorded);

  test('encodes control-token text in a message as ordinary text', async () => {
    expect([...(await tokenizer.encodeChat(parseRecordedChat(recorded.markers.chat), ''))]).toEqual(
      recorded.markers.tokens,
    );
  });
});
