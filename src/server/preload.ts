import { RequestError, SetupError } from '../common/errors.ts';
import type { ServerSettings } from './config/server-options.ts';
import { ApiError } from './http/api-error.ts';
import type { AppState } from './http/app-state.ts';
import type { ReaderOptions } from './protocol/dialect.ts';
import { parseJsonWithSource } from './protocol/json-source.ts';
import { readSavedRequests, type SavedRequest } from './protocol/saved-requests.ts';
import { type JsonDocument, readRequestFile } from './request-file.ts';
import { FILE_PIN_ID_PREFIX, resolveTenants, warmPrompts } from './routes/warming.ts';

type PreloadTarget = Pick<AppState, 'model' | 'engine'>;

/** Reads and validates the files of `--public-prefix` and `--warm`, so that an error precedes a long download. */
export function readPreloads(settings: ServerSettings, tenants: readonly string[]) {
  const publicPrefixes = readRequests(settings.publicPrefixPath, settings);
  const pins = readRequests(settings.warmPath, settings).map(({ request, location }) => {
    try {
      return { request, location, tenants: resolveTenants(request.tenant, { tenants }) };
    } catch (error) {
      throw addLocation(error, location);
    }
  });
  return {
    async pinPublicPrefixes({ model }: PreloadTarget): Promise<void> {
      for (const { request, location } of publicPrefixes) {
        for (const prompt of request.prompts) await model.pinPublicPrefix(prompt).catch(rethrowWithLocation(location));
      }
    },
    async pinWarmPrompts(target: PreloadTarget): Promise<void> {
      for (const { request, location, tenants } of pins)
        await warmPrompts(target, request, { tenants, pinIdPrefix: FILE_PIN_ID_PREFIX }).catch(
          rethrowWithLocation(location),
        );
    },
  };
}

function readRequests(path: string | undefined, settings: ServerSettings): SavedRequest[] {
  return (path === undefined ? [] : readRequestFile(path)).flatMap((document) => parseRequests(document, settings));
}

export function parseRequests({ text, location }: JsonDocument, options: ReaderOptions): SavedRequest[] {
  try {
    const saved = readSavedRequests(parseJsonWithSource(text), options);
    return saved.map(({ request, location: itemLocation }) => ({ request, location: `${location}: ${itemLocation}` }));
  } catch (error) {
    throw addLocation(error, `${location}: `);
  }
}

export function rethrowWithLocation(location: string): (error: unknown) => never {
  return (error) => {
    throw addLocation(error, location);
  };
}

function addLocation(error: unknown, location: string): unknown {
  return error instanceof ApiError || error instanceof RequestError ? new SetupError(location + error.message) : error;
}
