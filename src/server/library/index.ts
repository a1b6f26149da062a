import { readPreloads } from '../preload.ts';
import * as serving from '../start-server.ts';
import type * as Api from './api.d.ts';
import { generate } from './generate.ts';
import { readModelOptions, readServerOptions } from './read-options.ts';

export const startServer: typeof Api.startServer = async (options = {}) => {
  const { url, engine, close } = await serving.startServer(readServerOptions(options));
  return { url, crashed: engine.crashed, close };
};

export const loadModel: typeof Api.loadModel = async (options = {}) => {
  const resources = new AsyncDisposableStack();
  let closePromise: Promise<void> | undefined;
  const close = () => (closePromise ??= resources.disposeAsync());
  try {
    const config = readModelOptions(options);
    const preloads = readPreloads(config, ['']);
    const loaded = await serving.loadModel(config, resources);
    await preloads.pinPublicPrefixes(loaded);
    await preloads.pinWarmPrompts(loaded);
    const { model } = loaded;
    const { name, maxModelLength } = model;
    return {
      name,
      contextTokens: maxModelLength,
      close,
      generate: (request, generateOptions = {}) => generate({ model, readerOptions: config }, request, generateOptions),
    };
  } catch (error) {
    await close();
    throw error;
  }
};
