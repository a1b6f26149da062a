import { deserialize, serialize } from 'node:v8';
import type { Coroutine } from './time-slices.ts';

/** A structured clone in batches, each of which is fast to serialize and deserialize. The buffers are transferable. */
export type SerializedBatches = ArrayBuffer[];

/** A batch ends after this many entries, a string or typed array counting as one more for each `LENGTH_PER_ENTRY`. */
const ENTRIES_PER_BATCH = 4096;
const LENGTH_PER_ENTRY = 256;

/** Precedes a container's members. It is the only kind of entry that is an array. */
type ContainerHeader = [kind: 'array' | 'map' | 'object', memberCount: number];

/**
 * Flattens arrays, Maps and plain objects in preorder, with each key before its value. Anything else is one entry.
 * Listing a plain object's keys cannot be paused, so an object with unbounded keys must be a Map or JSON text.
 */
export function* flattenInBatches(value: unknown): Generator<unknown[]> {
  const stack: Iterator<unknown>[] = [[value].values()];
  let [batch, size]: [unknown[], number] = [[], 0];
  while (stack.length > 0) {
    const { done, value: member } = stack.at(-1)!.next();
    if (done) {
      stack.pop();
      continue;
    }
    const container = openContainer(member);
    if (container) stack.push(container.members);
    batch.push(container?.header ?? member);
    size += 1 + getFlatLength(member) / LENGTH_PER_ENTRY;
    if (size < ENTRIES_PER_BATCH) continue;
    yield batch;
    [batch, size] = [[], 0];
  }
  yield batch;
}

function getFlatLength(entry: unknown): number {
  if (typeof entry === 'string' || entry instanceof String) return entry.length;
  return ArrayBuffer.isView(entry) ? entry.byteLength : 0;
}

function openContainer(value: unknown): { header: ContainerHeader; members: Iterator<unknown> } | undefined {
  if (typeof value !== 'object' || value === null) return undefined;
  if (Array.isArray(value)) return { header: ['array', value.length], members: value.values() };
  if (value instanceof Map) return { header: ['map', 2 * value.size], members: iterateKeysAndValues(value) };
  if (Object.getPrototypeOf(value) !== Object.prototype) return undefined;
  const members: unknown[] = [];
  for (const key of Object.keys(value)) members.push(key, Reflect.get(value, key));
  return { header: ['object', members.length], members: members.values() };
}

function* iterateKeysAndValues(map: Map<unknown, unknown>): Generator<unknown> {
  for (const entry of map) yield* entry;
}

export function* serializeBatches(value: unknown): Coroutine<SerializedBatches> {
  const batches: SerializedBatches = [];
  for (const batch of flattenInBatches(value)) {
    // `serialize` allocates a buffer of its own, outside Node's shared pool.
    batches.push(serialize(batch).buffer as ArrayBuffer);
    yield;
  }
  return batches;
}

interface OpenContainer {
  readonly value: unknown[] | Map<unknown, unknown> | Record<string, unknown>;
  remainingMembers: number;
  key?: unknown;
}

export function* deserializeBatches<Value>(batches: SerializedBatches): Coroutine<Value> {
  const root: unknown[] = [];
  const stack: OpenContainer[] = [{ value: root, remainingMembers: 1 }];
  for (const batch of batches) {
    for (const entry of deserialize(new Uint8Array(batch)) as unknown[]) {
      const opened = Array.isArray(entry) ? createContainer(entry as ContainerHeader) : undefined;
      addMember(stack.at(-1)!, opened ? opened.value : entry);
      if (opened) stack.push(opened);
      while (stack.at(-1)?.remainingMembers === 0) stack.pop();
    }
    yield;
  }
  return root[0] as Value;
}

function createContainer([kind, memberCount]: ContainerHeader): OpenContainer {
  return { value: kind === 'array' ? [] : kind === 'map' ? new Map() : {}, remainingMembers: memberCount };
}

function addMember(container: OpenContainer, member: unknown): void {
  const { value, key } = container;
  const isKey = container.remainingMembers-- % 2 === 0;
  if (Array.isArray(value)) value.push(member);
  else if (isKey) container.key = member;
  else if (value instanceof Map) value.set(key, member);
  else if (key !== '__proto__') value[key as string] = member;
  else Object.defineProperty(value, key, { value: member, enumerable: true, writable: true, configurable: true });
}
