import { dirname, join } from 'node:path';
import { SetupError } from '../../common/errors.ts';
import { readTextOrEmpty } from '../../common/optional-file.ts';
import { type Environment, getTokenPath, isTruthy } from './hub-environment.ts';
import { readIniFile } from './ini-file.ts';

const TOKEN_VARIABLES = ['HF_TOKEN', 'HUGGING_FACE_HUB_TOKEN'];

export interface HubToken {
  /** Absent if requests are anonymous. */
  readonly value?: string;
  /** Where `value` came from, for error messages. */
  readonly source?: string;
  /** What the operator must do to authenticate, as an imperative clause. */
  readonly remedy: string;
}

/** Checked here, because fetch's own error for an invalid header would include the token. */
const isValidHeaderValue = (value: string) => /^[!-~]+$/.test(value);

/** A saved token that is corrupt is ignored, since public models need none. */
function toSavedToken(text: string, source: string, remedy: string): HubToken {
  const value = text.replace(/[\r\n]/g, '').trim();
  return isValidHeaderValue(value) ? { value, source, remedy } : { remedy };
}

/** The token that huggingface_hub would send, from the same sources in the same order. */
export function resolveHubToken(env: Environment): HubToken {
  if (isTruthy(env.HF_HUB_DISABLE_IMPLICIT_TOKEN)) return { remedy: 'unset HF_HUB_DISABLE_IMPLICIT_TOKEN' };
  const path = getTokenPath(env);
  if (env.HF_PROFILE) {
    const section = readIniFile(join(dirname(path), 'stored_tokens'))[`oauth-${env.HF_PROFILE}`];
    const source = `HF_PROFILE=${env.HF_PROFILE}`;
    return toSavedToken(section?.['hf-token'] ?? '', source, `run "hf auth login" for ${source}`);
  }
  const variable = TOKEN_VARIABLES.find((name) => env[name]);
  const value = variable && env[variable]!.trim();
  const remedy = 'set HF_TOKEN';
  if (!value) return toSavedToken(readTextOrEmpty(path), path, remedy);
  if (!isValidHeaderValue(value)) throw new SetupError(`${variable} does not hold a valid token.`);
  return { value, source: variable, remedy };
}
