import { setImmediate } from 'node:timers/promises';
import { expect, test } from 'vitest';
import { createSeededRandom } from '../../../support/engine/cache-checks.ts';
import { createMemoryRecordStore } from '../../../support/memory-record-store.ts';
import {
  createCompletedResponse,
  openStoredResponses,
  roundTripJson,
  TENANT,
} from '../../../support/server/response-harness.ts';

const SEED_COUNT = 20;
const DAY_MS = 86_400_000;
const WRITE_FAILURE = new Error('Injected write failure');
const listMarkers = (text) => new Set(text.match(/<\w+>/g));

/** Random overlapping operations, checked against a model in which each response contains its full conversation. */
class Simulation {
  nowMs = 0;
  serial = 0;
  failureRate = 0;
  files = new Map();
  /** By id. Each has the fields of a flat record. */
  expected = new Map();
  deleted = [];
  /** Functions that store a response whose history has been loaded. */
  generating = [];

  constructor(seed, counts) {
    Object.assign(this, { random: createSeededRandom(seed), counts });
    this.open();
  }

  open() {
    const beforeWrite = async () => {
      for (let delay = this.random.nextInt(3); delay > 0; delay--) await setImmediate();
      if (this.writesBeforeCrash-- === 0) this.crashedFiles = new Map(this.files);
      if (this.random.nextInt(100) < this.failureRate) throw WRITE_FAILURE;
    };
    this.generating = [];
    Object.assign(
      this,
      openStoredResponses(createMemoryRecordStore(this.files, beforeWrite), { now: () => this.nowMs }),
    );
  }

  createBody() {
    const { random } = this;
    const live = [...this.expected.values()];
    const createItem = () => {
      const source = live.length > 0 && random.nextInt(4) === 0 && random.pick(live);
      const item = source && random.pick([...source.input, ...source.response.output]);
      if (item && this.expected.has(`resp_${item.id.split('_')[1]}`)) return { type: 'item_reference', id: item.id };
      return { role: 'user', content: `<${random.nextInt(2) ? `u${this.serial++}` : `common${random.nextInt(3)}`}>` };
    };
    return {
      instructions: random.pick([null, `<short${this.serial++}>`, `<rules${random.nextInt(2)}>`.padEnd(600)]),
      previous_response_id: live.length > 0 && random.nextInt(4) > 0 ? random.pick(live).id : null,
      input: Array.from({ length: random.pick([0, 1, 1, 2, 18]) }, createItem),
    };
  }

  /** Returns what a flat record of the response would be. */
  createRecord(body) {
    const serial = this.serial++;
    const logprobs = this.random.pick([[], [{ token: `<token${serial}>` }]]);
    const response = createCompletedResponse(serial, body, { text: `<a${serial}>`, logprobs, nowMs: this.nowMs });
    const listItems = (record) => (record ? [...record.input, ...record.response.output] : []);
    const currentItems = body.input.map((item, index) =>
      item.id
        ? listItems(this.expected.get(`resp_${item.id.split('_')[1]}`)).find(({ id }) => id === item.id)
        : { ...item, type: 'message', id: `in_${serial}_i${index}` },
    );
    const input = [...listItems(this.expected.get(body.previous_response_id)), ...currentItems];
    return { tenant: TENANT, id: response.id, expiresAtMs: this.nowMs + 30 * DAY_MS, input, response };
  }

  async beginResponse() {
    const body = this.createBody();
    const record = this.createRecord(body);
    const history = await this.responses.loadHistory(body);
    const getText = ({ content }) => content[0].text ?? content;
    expect([...history.previousItems, ...history.currentItems].map(getText)).toEqual(record.input.map(getText));
    this.generating.push(async () => {
      await this.responses.put(record.response, history);
      if (body.previous_response_id && !this.expected.has(body.previous_response_id)) this.counts.orphans++;
      if (record.expiresAtMs > this.nowMs) this.expected.set(record.id, record);
    });
  }

  async deleteRandom() {
    const id = this.random.pick([...this.expected.keys()]);
    const record = this.expected.get(id);
    if (!record) return;
    this.expected.delete(id);
    await this.responses.delete(id).catch((error) => {
      if (error !== WRITE_FAILURE) throw error;
      // The deletion has taken effect if only the compaction of another file failed.
      const file = JSON.parse(this.files.get(JSON.stringify([TENANT, id])) ?? '{}');
      if (file.rootHash ?? file.response) this.expected.set(id, record);
      this.counts.failedDeletions++;
    });
    if (!this.expected.has(id)) this.deleted.push(record);
  }

  async runConcurrently() {
    const finish = () => this.generating.splice(this.random.nextInt(this.generating.length), 1)[0]?.();
    const operations = [finish, finish, () => this.deleteRandom(), () => this.records.sweep()];
    const runAfterDelay = async () => {
      for (let delay = this.random.nextInt(3); delay > 0; delay--) await setImmediate();
      await Promise.resolve(this.random.pick(operations)()).catch((error) => expect(error).toBe(WRITE_FAILURE));
    };
    await Promise.all(Array.from({ length: 4 }, runAfterDelay));
  }

  /** Restarts from the files as they were between two writes of a deletion. */
  async crashDuringDeletion() {
    const before = new Map(this.expected);
    [this.writesBeforeCrash, this.crashedFiles] = [this.random.nextInt(3), undefined];
    await this.deleteRandom();
    this.writesBeforeCrash = -1;
    if (!this.crashedFiles) return;
    this.counts.crashes++;
    this.files = this.crashedFiles;
    this.open();
    for (const [id, record] of before) if (this.records.get(TENANT, id)) this.expected.set(id, record);
    this.deleted = this.deleted.filter(({ id }) => !this.expected.has(id));
  }

  advanceClock() {
    this.nowMs += 11 * DAY_MS;
    for (const [id, record] of this.expected) {
      if (record.expiresAtMs <= this.nowMs && this.expected.delete(id)) this.deleted.push(record);
    }
  }

  addFlatRecords() {
    for (let count = 0; count < 4; count++) {
      const record = this.createRecord(this.createBody());
      this.expected.set(record.id, record);
      this.files.set(JSON.stringify([TENANT, record.id]), JSON.stringify(record));
    }
    this.open();
  }

  async checkResponses() {
    for (const { id, response, input } of this.expected.values()) {
      expect(JSON.stringify(roundTripJson(this.responses.getResponse(id)))).toBe(JSON.stringify(response));
      const listed = (await this.responses.listInput(id)).map(({ item, json }) => json ?? item);
      expect(JSON.stringify(roundTripJson(listed))).toBe(JSON.stringify(input));
    }
    for (const { id, response } of this.deleted.slice(-2)) {
      expect(() => this.responses.getResponse(id)).toThrow('No stored response');
      const input = [{ type: 'item_reference', id: response.output[0].id }];
      await expect(this.responses.loadHistory({ input })).rejects.toMatchObject({ status: 404 });
    }
  }

  /** The files have the text of the live responses, and no other. */
  checkFiles() {
    const expectedMarkers = listMarkers(JSON.stringify([...this.expected.values()]));
    expect([...listMarkers([...this.files.values()].join()).symmetricDifference(expectedMarkers)]).toEqual([]);
  }
}

test('responses stay intact and deleted text is erased, through failed writes, crashes and restarts', async () => {
  const counts = { orphans: 0, failedDeletions: 0, crashes: 0 };
  for (let seed = 0; seed < SEED_COUNT; seed++) {
    const simulation = new Simulation(seed, counts);
    const { random } = simulation;
    if (seed % 2 === 1) simulation.addFlatRecords();
    for (let round = 0; round < 20; round++) {
      for (let count = random.nextInt(5); count > 0; count--) await simulation.beginResponse();
      simulation.failureRate = random.pick([0, 0, 40]);
      await simulation.runConcurrently();
      simulation.failureRate = 0;
      if (random.nextInt(6) === 0) await simulation.crashDuringDeletion();
      if (random.nextInt(8) === 0) simulation.open();
      if (random.nextInt(8) === 0) simulation.advanceClock();
      await simulation.checkResponses();
      if (random.nextInt(2) === 0) continue;
      await simulation.records.sweep();
      simulation.checkFiles();
    }
    await simulation.records.sweep();
    while (simulation.expected.size > 0) {
      await simulation.deleteRandom();
      simulation.checkFiles();
    }
    expect(simulation.files.size, `seed ${seed}`).toBe(0);
  }
  expect(Math.min(...Object.values(counts))).toBeGreaterThan(10);
});

const LONG_TEXT = 'x'.repeat(20_000);
const createMessage = (turn) => ({ role: 'user', content: String(turn).padEnd(1000) });
const listTurns = (count) => Array.from({ length: count }, (_, turn) => turn);
const continueTurn = (turn) => ({ previous_response_id: turn >= 0 ? `resp_${turn}` : null });

test.each(
  Object.entries({
    'a chain': (turn) => ({ ...continueTurn(turn - 1), input: [createMessage(turn)] }),
    'a chain that repeats its instructions and tools': (turn) => ({
      ...continueTurn(turn - 1),
      input: [createMessage(turn)],
      instructions: LONG_TEXT,
      tools: [{ type: 'function', name: 'tool', description: LONG_TEXT }],
    }),
    'branches from a long start': (turn) => ({
      ...continueTurn(Math.floor((turn - 1) / 2)),
      input: turn === 0 ? LONG_TEXT : [createMessage(turn)],
    }),
    'references to one long item': (turn) => ({
      input: turn === 0 ? LONG_TEXT : [{ type: 'item_reference', id: 'in_0_i0' }, createMessage(turn)],
    }),
    'a history that is sent again with references to the outputs': (turn) => ({
      input: listTurns(turn)
        .flatMap((earlier) => [createMessage(earlier), { type: 'item_reference', id: `msg_${earlier}_0` }])
        .concat(createMessage(turn)),
    }),
  }),
)('%s takes constant space for each turn, and evicts nothing', async (_, createBody) => {
  const store = createMemoryRecordStore();
  const { responses } = openStoredResponses(store, { bytesPerTenant: 800_000 });
  const countBytes = () => [...store.files.values()].reduce((sum, { length }) => sum + length, 0);
  const storeResponse = async (serial, body) =>
    responses.put(createCompletedResponse(serial, body), await responses.loadHistory(body));
  await storeResponse('other', { input: 'Keep me' });
  for (const turn of listTurns(10)) await storeResponse(turn, createBody(turn));
  const initialBytes = countBytes();
  for (const turn of listTurns(110).slice(10)) await storeResponse(turn, createBody(turn));
  expect((countBytes() - initialBytes) / 100).toBeLessThan(3000);
  expect([store.files.size, responses.getResponse('resp_other').id]).toEqual([111, 'resp_other']);
});
