// Clients such as Gemini CLI drop thoughts from their history and replay only a call's `thoughtSignature`. It therefore
// contains the reasoning, encoded and not encrypted, so that the next prompt continues the cached tokens.

/** Distinguishes this server's signatures from Google's. Its six bytes are a whole number of base64 groups. */
const SIGNATURE_PREFIX = Buffer.from('plain:').toString('base64');

export function encodeThoughtSignature(reasoning: string): string {
  return SIGNATURE_PREFIX + Buffer.from(reasoning).toString('base64');
}

/** Returns an empty string for another server's signature. */
export function decodeThoughtSignature(signature: string | null | undefined): string {
  if (!signature?.startsWith(SIGNATURE_PREFIX)) return '';
  return Buffer.from(signature.slice(SIGNATURE_PREFIX.length), 'base64').toString();
}
