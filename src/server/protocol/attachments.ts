import { isUtf8 } from 'node:buffer';
import type { Prompt } from '../../generation/generation.ts';
import type { ChatMessage } from '../../tokenizer/chat.ts';

// The served models read only text. Clients resend their whole history, so rejecting one attachment would fail every
// later turn. It is replaced with a placeholder instead, which depends only on its kind and so never breaks a prefix.

export type AttachmentKind = 'image' | 'audio' | 'video' | 'file';

/** The part of a message that one or more content parts render as. */
export type MessageContent = Pick<ChatMessage, 'content' | 'omittedAttachmentCount'>;

const TEXT_MEDIA_TYPE_PATTERN = /^(text\/|application\/([\w.-]+\+)?(json|xml|(x-)?(yaml|javascript|typescript))\b)/i;

export function omitAttachment(kind: AttachmentKind): MessageContent {
  return { content: `[${kind} omitted: this model reads only text]`, omittedAttachmentCount: 1 };
}

/** Returns the text of an inline UTF-8 text file, and a placeholder for anything else. */
export function readAttachment(mediaType: string | null | undefined, base64Data?: string | null): MessageContent {
  if (typeof base64Data === 'string' && TEXT_MEDIA_TYPE_PATTERN.test(mediaType ?? '')) {
    const bytes = Buffer.from(base64Data, 'base64');
    // Unlike `Buffer.toString`, `TextDecoder` removes a byte order mark.
    if (isUtf8(bytes)) return { content: new TextDecoder().decode(bytes) };
  }
  const kind = /^(image|audio|video)\//.exec(mediaType?.toLowerCase() ?? '')?.[1];
  return omitAttachment((kind ?? 'file') as AttachmentKind);
}

export function joinContents(contents: readonly MessageContent[], separator = '\n'): MessageContent {
  const content = contents.map((part) => part.content).join(separator);
  const omittedAttachmentCount = sumOmittedAttachments(contents);
  return omittedAttachmentCount > 0 ? { content, omittedAttachmentCount } : { content };
}

/** For attachments that a dialect lists beside a message's text, such as Ollama's `images`. */
export function appendPlaceholders(body: MessageContent, kinds: readonly AttachmentKind[]): MessageContent {
  return kinds.length === 0 ? body : joinContents([...(body.content ? [body] : []), ...kinds.map(omitAttachment)]);
}

/** Puts each heading that is not empty, such as a file name, on its own line before `body`. */
export function addHeadings(body: MessageContent, ...headings: (string | null | undefined)[]): MessageContent {
  return joinContents([...headings.flatMap((content) => (content ? { content } : [])), body]);
}

export function countOmittedAttachments(prompts: readonly Prompt[]): number {
  return sumOmittedAttachments(prompts.flatMap((prompt) => (prompt.kind === 'chat' ? prompt.chat.messages : [])));
}

function sumOmittedAttachments(contents: readonly MessageContent[]): number {
  return contents.reduce((sum, { omittedAttachmentCount = 0 }) => sum + omittedAttachmentCount, 0);
}
