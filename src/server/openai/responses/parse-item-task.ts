import { scanJsonBody } from '../../http/json-body.ts';
import { compactJson } from '../../protocol/compact-json.ts';
import { Item } from './items.ts';

export interface ParsedItem {
  readonly item: Item;
  readonly nodeCount: number;
}

/** The part of `ItemParser` that runs on a task thread. */
export function runTask(json: Buffer): ParsedItem {
  return { nodeCount: scanJsonBody(json).nodeCount, item: compactJson(JSON.parse(json.toString()), Item) };
}
