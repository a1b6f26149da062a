import type { SegmentPosition } from './encoding/pre-tokenizer.ts';
import type { AddedToken } from './encoding/tokenizer-json.ts';

/** A fill-in-the-middle prompt. Control-token text in any field is encoded as ordinary text. */
export interface Infill {
  readonly prefix: string;
  /** The end of the prefix, which is encoded separately, as in llama.cpp. Editors send the cursor's line in it. */
  readonly linePrefix?: string;
  readonly suffix: string;
  /** If defined, even as empty, the prompt starts with llama.cpp's repository-level context. */
  readonly contextFiles?: readonly { readonly name: string; readonly text: string }[];
}

/** The control tokens with which a model was trained to fill in the middle. */
export interface InfillFormat extends Pick<TokenFamily, 'isSuffixFirst'> {
  readonly prefix: AddedToken;
  readonly suffix: AddedToken;
  readonly middle?: AddedToken;
  readonly repository?: AddedToken;
  readonly fileSeparator?: AddedToken;
  readonly stopTokenIds: readonly number[];
}

interface TokenFamily {
  readonly tokens: readonly [prefix: string, suffix: string, middle?: string];
  readonly isSuffixFirst?: boolean;
}

const TOKEN_FAMILIES: readonly TokenFamily[] = [
  // Qwen, CodeGemma and Granite 4
  { tokens: ['<|fim_prefix|>', '<|fim_suffix|>', '<|fim_middle|>'] },
  // StarCoder and Granite 3, then SantaCoder
  { tokens: ['<fim_prefix>', '<fim_suffix>', '<fim_middle>'] },
  { tokens: ['<fim-prefix>', '<fim-suffix>', '<fim-middle>'] },
  // DeepSeek
  { tokens: ['<｜fim▁begin｜>', '<｜fim▁hole｜>', '<｜fim▁end｜>'] },
  // Code Llama
  { tokens: ['▁<PRE>', '▁<SUF>', '▁<MID>'] },
  { tokens: ['<PRE>', '<SUF>', '<MID>'] },
  // GLM, Falcon-H1 and PLaMo
  { tokens: ['<|code_prefix|>', '<|code_suffix|>', '<|code_middle|>'] },
  { tokens: ['<|prefix|>', '<|suffix|>', '<|middle|>'] },
  { tokens: ['<|plamo:fim_prefix|>', '<|plamo:fim_suffix|>', '<|plamo:fim_middle|>'] },
  // Codestral's vocabulary has `[MIDDLE]`, but its prompt ends with the prefix.
  { tokens: ['[PREFIX]', '[SUFFIX]'], isSuffixFirst: true },
  // Seed-Coder
  { tokens: ['<[fim-prefix]>', '<[fim-suffix]>', '<[fim-middle]>'], isSuffixFirst: true },
];

const REPOSITORY_TOKENS = ['<|fim_repo|>', '<|repo_name|>', '<fim-repo>', '<REPO>', '<reponame>'];
const FILE_SEPARATOR_TOKENS = ['<|file_sep|>', '<|plamo:file_separator|>'];
/** An instruction-tuned model ends the middle as it did in pre-training, with a token that is no longer its EOS. */
const END_TOKENS = `
  <|endoftext|> <|end_of_text|> <｜end▁of▁sentence｜> <eos> <EOT> ▁<EOT> <|file_separator|> <file_sep>
  <|fim_pad|> <fim_pad> <fim-pad> [MIDDLE]`.match(/\S+/g)!;

/** Returns undefined if the model has no complete family of tokens. */
export function detectInfillFormat(controlTokens: readonly AddedToken[]): InfillFormat | undefined {
  const tokensByText = new Map(controlTokens.map((token) => [token.content, token]));
  const findTokens = (texts: readonly (string | undefined)[]) => texts.flatMap((text) => tokensByText.get(text!) ?? []);
  const family = TOKEN_FAMILIES.find(({ tokens }) => findTokens(tokens).length === tokens.length);
  if (!family) return undefined;
  const [prefix, suffix, middle] = findTokens(family.tokens);
  const stopTokens = findTokens([...family.tokens, ...REPOSITORY_TOKENS, ...FILE_SEPARATOR_TOKENS, ...END_TOKENS]);
  return {
    prefix: prefix!,
    suffix: suffix!,
    middle,
    isSuffixFirst: family.isSuffixFirst,
    repository: findTokens(REPOSITORY_TOKENS)[0],
    fileSeparator: findTokens(FILE_SEPARATOR_TOKENS)[0],
    stopTokenIds: stopTokens.map(({ id }) => id),
  };
}

export type InfillPart = AddedToken | { readonly text: string; readonly position: SegmentPosition };

/** A prompt in three sections, in the order in which an editor's next request is more likely to change them. */
export interface InfillSections {
  readonly context: readonly InfillPart[];
  readonly beforeCursor: readonly InfillPart[];
  readonly afterCursor: readonly InfillPart[];
}

export function buildInfillSections(format: InfillFormat, infill: Infill): InfillSections {
  // A SentencePiece vocabulary prepends a space to the prefix, which starts the file, but not to the suffix.
  const prefix = [format.prefix, toTextPart(infill.prefix, 'first'), toTextPart(infill.linePrefix ?? '')];
  const suffix = [format.suffix, toTextPart(infill.suffix)];
  const middle = format.middle ? [format.middle] : [];
  return {
    context: infill.contextFiles ? buildContext(format, infill.contextFiles) : [],
    beforeCursor: format.isSuffixFirst ? [...suffix, ...prefix] : prefix,
    afterCursor: format.isSuffixFirst ? middle : [...suffix, ...middle],
  };
}

/** The placeholder names and the snippet heading are llama.cpp's, so that both servers encode the same prompt. */
function buildContext({ repository, fileSeparator }: InfillFormat, files: NonNullable<Infill['contextFiles']>) {
  const createHeading = (name: string) =>
    fileSeparator ? [fileSeparator, toTextPart(`${name}\n`)] : [toTextPart('\n\n--- snippet ---\n\n')];
  return [
    ...(repository ? [repository, toTextPart('myproject\n')] : []),
    ...files.flatMap(({ name, text }) => [...createHeading(name), toTextPart(text)]),
    ...(fileSeparator ? createHeading('filename') : []),
  ];
}

function toTextPart(text: string, position: SegmentPosition = 'continued'): InfillPart {
  return { text: text.toWellFormed(), position };
}
