import type { FastifyReply } from 'fastify';
import type { Prompt } from '../../generation/generation.ts';
import { countOmittedAttachments } from '../protocol/attachments.ts';

export const OMITTED_ATTACHMENTS_HEADER = 'x-reprise-omitted-attachments';

/** Reports how many attachments of `prompts` were replaced with placeholders, if any were. */
export function setOmittedAttachmentsHeader(reply: FastifyReply, prompts: readonly Prompt[]): void {
  const count = countOmittedAttachments(prompts);
  if (count > 0) reply.header(OMITTED_ATTACHMENTS_HEADER, count);
}
