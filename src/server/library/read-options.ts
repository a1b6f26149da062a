import { Command } from 'commander';
import { SetupError } from '../../common/errors.ts';
import { SERVER_SCHEMA } from '../config/config-schema.ts';
import { addServeFlags, readServeArguments } from '../config/flags.ts';
import { resolveConfig } from '../config/resolve-config.ts';
import type { ServerOptions } from '../config/server-options.ts';
import { getFlagName, listSettings } from '../config/setting.ts';
import type * as Api from './api.d.ts';

/** The `flags` option holds command-line syntax. */
function parseFlags(flags: readonly string[]): Command {
  return addServeFlags(new Command().helpOption(false))
    .configureOutput({ writeErr() {} })
    .exitOverride(({ message }) => {
      throw new SetupError(message.replace(/^error: /, ''));
    })
    .parse(flags, { from: 'user' });
}

export function readServerOptions(options: Api.ServerOptions): ServerOptions {
  const { model, flags = [], apiKeys, adminKey, onProgress, ...values } = options;
  const fromFlags = readServeArguments(parseFlags(flags), model?.trim() || undefined);
  const config = resolveConfig({
    model: fromFlags.model,
    values: { ...values, ...fromFlags.values },
    keys: { apiKeys, adminKey },
  });
  return { ...config, onProgress };
}

/** As `readServerOptions`, but throws on an option that has no effect without an HTTP server. */
export function readModelOptions(options: Api.ModelOptions): ServerOptions {
  const config = readServerOptions(options);
  const isSet = (key: string) => Reflect.get(config, key) !== undefined;
  const [httpOptionName] = [
    ...listSettings(SERVER_SCHEMA).flatMap(([key, setting]) =>
      setting.isHttpOnly && isSet(key) ? getFlagName(setting) : [],
    ),
    ...['apiKeys', 'adminKey'].filter(isSet),
  ];
  if (httpOptionName) throw new SetupError(`${httpOptionName} is an option of startServer, not of loadModel.`);
  return config;
}
