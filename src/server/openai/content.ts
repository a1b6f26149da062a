import Type, { type Static } from 'typebox';
import { quoteValue } from '../../common/errors.ts';
import { createFieldError, requireField } from '../http/api-error.ts';
import {
  type AttachmentKind,
  addHeadings,
  joinContents,
  type MessageContent,
  omitAttachment,
  readAttachment,
} from '../protocol/attachments.ts';
import { OptionalString, optional, typeUnion } from '../protocol/schema.ts';
import { BreakpointFields, type RequestedBreakpoint, readBreakpointFields } from './caching.ts';

const FileFields = Type.Object({ filename: OptionalString, file_data: OptionalString });
/** Chat nests a file's fields under `file`, and Responses does not. */
const Part = Type.Object({
  type: Type.String(),
  text: OptionalString,
  refusal: OptionalString,
  file: optional(FileFields),
  ...FileFields.properties,
  ...BreakpointFields.properties,
});
export const Content = typeUnion(Type.String(), Type.Array(Part));

export const TEXT_PART_TYPES = new Set(['text', 'input_text', 'output_text']);
/** Matches OpenAI's and vLLM's types, such as `input_image`, `audio_url` and `image_embeds`. */
const MEDIA_PART_PATTERN = /^(?:input_|output_)?(image|audio|video)(?:_url|_reference|_embeds|_pil)?$/;
const DATA_URL_PREFIX_PATTERN = /^data:([^,]{0,256});base64,/i;

/** Joins the parts of message `messageIndex`, and appends their breakpoints to `breakpoints`. */
export function readContent(
  content: Static<typeof Content> | null | undefined,
  field: string,
  messageIndex: number,
  breakpoints: RequestedBreakpoint[],
): MessageContent {
  if (typeof content === 'string') return { content };
  let offset = -1;
  return joinContents(
    requireField(content, field).map((part, index) => {
      const partContent = readPart(part, `${field}[${index}]`);
      offset += 1 + partContent.content.length;
      breakpoints.push(...readBreakpointFields(part, { at: 'message', message: messageIndex, offset }));
      return partContent;
    }),
  );
}

function readPart(part: Static<typeof Part>, field: string): MessageContent {
  const { type } = part;
  if (TEXT_PART_TYPES.has(type)) return { content: requireField(part.text, `${field}.text`) };
  if (type === 'refusal') return { content: requireField(part.refusal, `${field}.refusal`) };
  if (type === 'file' || type === 'input_file') return readFile(part.file ?? part);
  const kind = MEDIA_PART_PATTERN.exec(type)?.[1];
  if (kind) return omitAttachment(kind as AttachmentKind);
  throw createFieldError(`${field}.type`, `must be a text, image, audio, video or file type, got ${quoteValue(type)}`);
}

function readFile({ filename, file_data: dataUrl }: Static<typeof FileFields>): MessageContent {
  const [prefix = '', mediaType] = DATA_URL_PREFIX_PATTERN.exec(dataUrl ?? '') ?? [];
  return addHeadings(readAttachment(mediaType, dataUrl?.slice(prefix.length)), filename);
}
