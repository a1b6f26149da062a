import { mapLazily } from '../../../common/json/json-chunks.ts';
import { TEXT_PART_TYPES } from '../content.ts';
import type { Item } from './items.ts';

/** Adds the fields that are optional in a request but required in a listing. */
export function formatInputItem(item: Item): object {
  const { type, role, content } = item;
  const formatted = { ...item, status: item.status ?? 'completed' };
  if (type === 'reasoning') return { ...formatted, summary: item.summary ?? [] };
  if (!content) return formatted;
  const parts = typeof content === 'string' ? [{ type: 'text', text: content }] : content;
  const textFields = role === 'assistant' ? { type: 'output_text', annotations: [] } : { type: 'input_text' };
  return {
    ...formatted,
    content: mapLazily(parts, (part) =>
      TEXT_PART_TYPES.has(part.type) ? { ...textFields, ...part, type: textFields.type } : part,
    ),
  };
}
