import { convertPagesToTokens, countCheckpointPages, describeCacheGroups } from '../common/cache-groups.ts';
import { formatBytes, formatCount } from '../common/format.ts';
import type { TierStats } from '../kv-cache/offload/tier.ts';
import type { KeySource } from '../server/config/api-keys.ts';
import type { ServerOptions } from '../server/config/server-options.ts';
import type { RunningServer } from '../server/start-server.ts';

const SAMPLE_CHAT = {
  messages: [{ role: 'user', content: 'What is the capital of France?' }],
  max_tokens: 32,
  temperature: 0,
};
const SAMPLE_COMPLETION = { prompt: 'The capital of France is', max_tokens: 16, temperature: 0 };

const ANY_ORIGIN_NOTE = 'With --allowed-origins * and no API key, any web page can use this server and read its cache.';

export async function formatStartupSummary(
  server: RunningServer,
  options: ServerOptions,
  keySource?: KeySource,
  flagNotes: readonly string[] = [],
): Promise<string[]> {
  const { url, model, engine, runnerDescription, dormantLeaseCount } = server;
  const { device, dtype, kernels, threads, kvBytes, notes } = runnerDescription;
  const formatTokenCount = (count: number) => `${formatCount(count)} tokens`;
  const prefixCacheNote = options.prefixCache === false ? ', prefix reuse off' : '';
  const hasKeys = Boolean(options.apiKeys?.length);
  const missingAdminKeyNote =
    hasKeys && !options.adminKey && 'Set REPRISE_ADMIN_KEY to use /metrics and to reset the cache.';
  const keyVariable = keySource?.isSingleKey && keySource.name !== '--api-key' ? keySource.name : 'REPRISE_API_KEY';
  const authorizationArgument = hasKeys ? ` -H "Authorization: Bearer $${keyVariable}"` : '';
  const unauthenticatedNote = `Listening on ${options.host} with no authentication: anyone who can reach this port can use it.`;
  const dormantLeasesNote =
    dormantLeaseCount > 0 &&
    `Kept ${dormantLeaseCount} of the data directory's pins and leases dormant: their tenant has no key, the lease ` +
      'quota is smaller, or the vocabulary has changed. They are restored with the earlier configuration.';
  const chatTemplateError = await getChatTemplateError(server);
  const [route, body] = chatTemplateError ? ['completions', SAMPLE_COMPLETION] : ['chat/completions', SAMPLE_CHAT];
  return [
    `Model    ${model.name}, up to ${formatTokenCount(model.maxModelLength)} a request`,
    `Device   ${device}, ${dtype}, ${kernels} kernels, ${threads} ${threads === 1 ? 'thread' : 'threads'}`,
    `Cache    ${formatTokenCount(convertPagesToTokens(engine.limits, engine.limits.pageCount))} in ${formatBytes(kvBytes)}${prefixCacheNote}`,
    ...formatCacheGroups(server),
    ...engine.getStats().tiers.map((tier) => `Tier     ${describeTier(tier, options)}`),
    ...(keySource?.name ? [`Keys     ${describeKeys(keySource, options)}`] : []),
    ...[
      ...notes,
      ...flagNotes,
      ...(keySource?.notes ?? []),
      dormantLeasesNote,
      chatTemplateError,
      missingAdminKeyNote,
      !server.loopbackOnly && !hasKeys && unauthenticatedNote,
      !hasKeys && options.allowedOrigins?.includes('*') && ANY_ORIGIN_NOTE,
    ]
      .filter(Boolean)
      .map((note) => `Note     ${note}`),
    `Ready at ${url}`,
    '',
    `curl ${url}/v1/${route}${authorizationArgument} -H 'Content-Type: application/json' -d '${JSON.stringify(body)}'`,
  ];
}

function formatCacheGroups({ model, engine: { limits }, runnerDescription }: RunningServer): string[] {
  if (!limits.cacheGroups) return [];
  const checkpointPages = countCheckpointPages(limits, model.maxModelLength);
  const checkpointBytes = (runnerDescription.kvBytes * checkpointPages) / limits.pageCount;
  return [
    `Groups   ${describeCacheGroups(limits.cacheGroups)}; a checkpoint takes up to ${formatBytes(checkpointBytes)} of the cache`,
  ];
}

function describeKeys({ name, isSingleKey }: KeySource, { apiKeys = [], adminKey }: ServerOptions): string {
  const isOperator = isSingleKey && apiKeys[0]?.key === adminKey;
  return `required, from ${name}${isOperator ? ", which is also the operator's key" : ''}`;
}

/** Shows only the host of a URL, since the rest may hold a password. */
function describeTier({ name, usedBytes, capacityBytes }: TierStats, options: ServerOptions): string {
  if (name === 'remote') return `remote, at ${new URL(options.remoteCacheUrl!).host}`;
  const location = name === 'disk' ? `, in ${options.dataDirectory}` : '';
  return `${name}, ${formatBytes(usedBytes!)} of ${formatBytes(capacityBytes!)} used${location}`;
}

/** A base model has no chat template, so its sample request has to be a plain completion. */
function getChatTemplateError({ model }: RunningServer): Promise<string | undefined> {
  const chat = { messages: [{ role: 'user', content: 'Hello' }], generationPromptMode: 'add' } as const;
  return model.tokenize({ kind: 'chat', chat }).then(
    () => undefined,
    (error: Error) => error.message,
  );
}
