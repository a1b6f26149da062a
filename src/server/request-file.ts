import { SetupError } from '../common/errors.ts';
import { readTextFile } from '../common/json/json-file.ts';

export interface JsonDocument {
  readonly text: string;
  /** The file, and the line if it contains JSON Lines. */
  readonly location: string;
}

/** The JSON texts in a file: its entire content, or each line that is not blank. Errors never quote the file. */
export function readRequestFile(path: string): JsonDocument[] {
  const text = readTextFile(path);
  const syntaxError = getJsonError(text);
  if (!syntaxError) return [{ text, location: path }];
  const lines = text
    .split(/\r\n?|\n/)
    .map((line, index) => ({ text: line.trim(), location: `${path}, line ${index + 1}` }));
  const documents = lines.filter((line) => line.text !== '');
  if (documents.length === 0) throw new SetupError(`${path} is empty. It must contain request bodies.`);
  const invalidDocument = documents.find((document) => getJsonError(document.text));
  if (!invalidDocument) return documents;
  // A first line that is not JSON by itself begins a document of many lines, in which the parser reports the position.
  const position = invalidDocument === documents[0] ? /at position (\d+)/.exec(syntaxError.message)?.[1] : undefined;
  const { location } = position
    ? lines[text.slice(0, Number(position)).split(/\r\n?|\n/).length - 1]!
    : invalidDocument;
  const hasLineNumber = position || invalidDocument !== documents[0] || !/^[[{]$/.test(invalidDocument.text);
  throw new SetupError(`${hasLineNumber ? location : path}: not valid JSON. The file must contain JSON or JSON Lines.`);
}

function getJsonError(text: string): Error | undefined {
  try {
    JSON.parse(text);
    return undefined;
  } catch (error) {
    return error as Error;
  }
}
