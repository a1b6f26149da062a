// The flags of `vllm serve` that are not in `ALL_SETTINGS`. `npm run docs:flags` lists them in docs/migration.md.
import { isJsonObject } from '../../../common/json/json-file.ts';
import { parseJson, parseScaledInteger } from '../value-types.ts';
import {
  defineRedundantSwitch,
  defineRedundantValues,
  defineRejectedFlag,
  defineRenamedFlag,
  defineRenamedSwitch,
  defineTranslatedFlag,
  type ForeignFlag,
} from './foreign-flag.ts';

export const ONE_GPU_ADVICE =
  'A server uses one GPU. Fit the model with --quantize, or run a replica on each GPU behind a router';
export const TEXT_ONLY_ADVICE = 'Only the language model is loaded, and input is text';
export const LORA_ADVICE = 'Adapters are not loaded. Merge the adapter into the checkpoint';
export const PROXY_ADVICE = 'Use a reverse proxy, and add its name to --allowed-hosts';

const KV_DTYPES = new Map([
  ['auto', 'auto'],
  ['fp8', 'fp8'],
  ['fp8_e4m3', 'fp8'],
  ['fp8_per_token_head', 'fp8'],
  ['int8_per_token_head', 'int8'],
]);
/** Formats that only a checkpoint can have. Its config names them too. */
const CHECKPOINT_FORMAT_PATTERN =
  /^(none|(awq|gptq)(_marlin)?|compressed-tensors|modelopt(_\w+)?|mxfp4|fbgemm_fp8|auto-round|moe_wna16)$/i;

function translateKvDtype(value: string): string[] | undefined {
  const dtype = KV_DTYPES.get(value);
  return dtype ? ['--kv-dtype', dtype] : undefined;
}

function translateQuantization(value: string): string[] | undefined {
  if (value === 'fp8') return ['--quantize', 'fp8'];
  if (value === 'int8_per_channel_weight_only') return ['--quantize', 'int8'];
  return CHECKPOINT_FORMAT_PATTERN.test(value) ? [] : undefined;
}

function translateKvBytes(value: string): string[] | undefined {
  const byteCount = parseScaledInteger(value);
  return byteCount ? ['--kv-memory', `${byteCount / 1024}KiB`] : undefined;
}

function translateHostCache(value: string): string[] | undefined {
  if (!/^\d+(\.\d+)?$/.test(value)) return undefined;
  return ['--host-cache', Number(value) === 0 ? 'off' : `${value}GiB`];
}

function translateSpeculativeConfig(value: string): string[] | undefined {
  const config = parseJson(value);
  if (!isJsonObject(config)) return undefined;
  const hasDraftModel = config.model != null && config.model !== 'ngram';
  return !hasDraftModel && /^(ngram|(\w+_)?mtp)$/.test(String(config.method ?? config.model)) ? [] : undefined;
}

function translateMediaLimits(value: string): string[] | undefined {
  const limits = parseJson(value);
  return isJsonObject(limits) && Object.values(limits).every((count) => count === 0) ? [] : undefined;
}

function translateLogLevel(value: string): string[] | undefined {
  if (/^(warning|error|critical)$/i.test(value)) return ['--no-request-log'];
  return /^info$/i.test(value) ? [] : undefined;
}

/** Older releases have a flag for each of these keys of config.json. */
function defineConfigFlag(name: string, key: string): ForeignFlag {
  return defineTranslatedFlag(name, undefined, `The same as ${key} in --hf-overrides`, (value) => [
    '--hf-overrides',
    JSON.stringify({ [key]: parseJson(value) ?? value }),
  ]);
}

const TRANSLATED_FLAGS = [
  defineRenamedFlag('--gpu-memory-utilization --device-memory-utilization', '--gpu-memory-fraction'),
  defineRenamedFlag('--max-num-batched-tokens', '--step-tokens'),
  defineRenamedSwitch('--enforce-eager', '--no-cuda-graphs'),
  defineRenamedSwitch('--enable-prefix-caching', '--prefix-cache'),
  defineRenamedSwitch('--no-enable-prefix-caching --disable-prefix-caching', '--no-prefix-cache'),
  defineRenamedSwitch(
    '--disable-log-requests --no-enable-log-requests --disable-uvicorn-access-log',
    '--no-request-log',
  ),
  defineTranslatedFlag(
    '--uvicorn-log-level --log-level',
    'info, warning, error, critical',
    'A level above info is the same as --no-request-log',
    translateLogLevel,
  ),
  defineTranslatedFlag(
    '--kv-cache-dtype',
    [...KV_DTYPES.keys()].join(', '),
    'The same as --kv-dtype, whose auto is the type of --dtype',
    translateKvDtype,
  ),
  defineTranslatedFlag('--kv-cache-memory-bytes', 'a byte count', 'The same as --kv-memory', translateKvBytes),
  defineTranslatedFlag('--kv-offloading-size', 'a number of GiB', 'The same as --host-cache', translateHostCache),
  defineTranslatedFlag(
    '--quantization -q',
    'fp8, int8_per_channel_weight_only, or a supported checkpoint format such as awq',
    "A checkpoint's own format is detected, and --quantize converts 16-bit weights to fp8, int8 or int4",
    translateQuantization,
  ),
  defineConfigFlag('--rope-scaling', 'rope_scaling'),
  defineConfigFlag('--rope-theta', 'rope_theta'),
];

const REDUNDANT_FLAGS = [
  defineRedundantValues(
    '--tensor-parallel-size --tensor-parallel -tp --pipeline-parallel-size -pp --data-parallel-size -dp --nnodes',
    ['1'],
    ONE_GPU_ADVICE,
  ),
  defineRedundantValues('--distributed-executor-backend', ['mp', 'uni'], 'A server is one process'),
  defineRedundantSwitch('--enable-expert-parallel -ep --disable-custom-all-reduce', 'A server uses one GPU'),
  defineRedundantSwitch('--enable-auto-tool-choice --enable-reasoning', 'Tool calls and reasoning are always parsed'),
  defineTranslatedFlag(
    '--tool-call-parser --reasoning-parser',
    undefined,
    'The syntax is detected from the chat template',
    () => [],
  ),
  defineRedundantSwitch('--trust-remote-code --no-trust-remote-code', "A checkpoint's code is never run"),
  defineRedundantSwitch('--enable-chunked-prefill', 'Prefill is always chunked'),
  defineRedundantSwitch('--async-scheduling --no-enforce-eager', 'On CUDA, steps overlap and replay CUDA graphs'),
  defineTranslatedFlag(
    '--speculative-config -sc',
    'method mtp or ngram, without a draft model',
    "Drafts come from the checkpoint's MTP head and from n-gram lookup, and their length is adaptive",
    translateSpeculativeConfig,
  ),
  defineRedundantSwitch('--language-model-only --skip-mm-profiling', TEXT_ONLY_ADVICE),
  defineTranslatedFlag('--limit-mm-per-prompt', 'limits of 0', TEXT_ONLY_ADVICE, translateMediaLimits),
  defineRedundantSwitch(
    '--enable-prompt-tokens-details --enable-request-id-headers --enable-tokenizer-info-endpoint',
    'This is always on',
  ),
  defineRedundantSwitch(
    '--enable-log-requests --disable-log-stats',
    'The log has one line for each request, without its text, and statistics are in /metrics',
  ),
  defineRedundantValues(
    '--load-format --tokenizer-mode --config-format',
    ['auto', 'hf', 'safetensors'],
    "Checkpoints are read in transformers' layout: config.json, tokenizer.json and safetensors",
  ),
  defineRedundantValues(
    '--runner --task --convert',
    ['auto', 'generate', 'none'],
    'The model generates text. --embeddings adds a small embedding model',
  ),
  defineRedundantValues(
    '--guided-decoding-backend --chat-template-content-format --model-impl',
    ['auto'],
    'There is one implementation',
  ),
  defineRedundantValues('--max-logprobs', ['20'], 'A request may ask for up to 20 alternatives'),
  defineRedundantValues('--allowed-methods --allowed-headers', ['["*"]'], '--allowed-origins allows all of them'),
  defineRedundantValues('--swap-space', ['0'], 'To keep evicted KV pages in host memory, use --host-cache'),
  defineRedundantValues('--cpu-offload-gb', ['0'], 'Weights stay on one device. Use --quantize or --device cpu'),
];

const REJECTED_FLAGS = [
  defineRejectedFlag('--config', 'Pass the flags themselves, or set REPRISE_* variables'),
  defineRejectedFlag('--hf-token', 'Set HF_TOKEN'),
  defineRejectedFlag(
    '--tokenizer --tokenizer-revision --code-revision --hf-config-path --skip-tokenizer-init',
    'All files come from one checkpoint. Use --revision, --hf-overrides, --chat-template or a local directory',
  ),
  defineRejectedFlag(
    '--data-parallel-* --decode-context-parallel-size -dcp --node-rank --master-* --enable-eplb --headless',
    ONE_GPU_ADVICE,
  ),
  defineRejectedFlag('--device-ids', 'Set CUDA_VISIBLE_DEVICES'),
  defineRejectedFlag('--enable-lora --lora-* --max-lora* --max-cpu-loras', LORA_ADVICE),
  defineRejectedFlag(
    '--mm-* --media-io-kwargs --allowed-local-media-path --allowed-media-domains --disable-chunked-mm-input',
    `${TEXT_ONLY_ADVICE}. Omit the flag`,
  ),
  defineRejectedFlag('--ssl-* --root-path --uds --middleware', PROXY_ADVICE),
  defineRejectedFlag('--allow-credentials', 'Cookies are not used. Omit it: --allowed-origins lets a page send a key'),
  defineRejectedFlag(
    `--attention-* -ac --moe-backend --linear-backend --mamba-* --kernel-config --compilation-config -cc
     --optimization-level -O* --max-cudagraph-capture-size --cudagraph-* --additional-config`,
    'Kernels are selected at start-up. Omit the flag, or see --no-cuda-graphs and --no-fused-kernels',
  ),
  defineRejectedFlag('--block-size', 'The device sets the page size, and cache hits are token-exact. Omit the flag'),
  defineRejectedFlag('--no-async-scheduling', 'Overlapped steps give the same output. Omit the flag'),
  defineRejectedFlag('--disable-sliding-window', 'Windows are cached too. Omit the flag, or use --max-model-len'),
  defineRejectedFlag('--num-gpu-blocks-override', 'Use --kv-tokens'),
  defineRejectedFlag(
    '--no-enable-chunked-prefill --disable-chunked-prefill --long-prefill-token-threshold',
    'Prefill is always chunked. --step-tokens limits a chunk',
  ),
  defineRejectedFlag('--max-num-queued-*', 'Use --max-queue'),
  defineRejectedFlag('--kv-transfer-config --kv-offloading-backend', 'Use --host-cache, --data-dir or --remote-cache'),
  defineRejectedFlag('--kv-events-config', 'Use --kv-events or --kv-events-to'),
  defineRejectedFlag(
    '--spec-* --speculative-model --num-speculative-tokens',
    'Speculative decoding is on and needs no draft model. Omit the flag, or use --no-speculation',
  ),
  defineRejectedFlag(
    '--tool-parser-plugin --reasoning-parser-plugin',
    'The syntax is detected from the chat template. Omit the flag, or use --chat-template',
  ),
  defineRejectedFlag('--tool-server', 'The server runs no tools. Run them in the client'),
  defineRejectedFlag('--structured-outputs-config', 'Constraints have one implementation. Omit the flag'),
  defineRejectedFlag('--enable-force-include-usage', 'Send stream_options.include_usage in the request'),
  defineRejectedFlag('--stream-interval --api-server-count', 'One thread streams each step of output. Omit the flag'),
  defineRejectedFlag(
    '--enable-sleep-mode',
    'The model stays loaded. Stop the server, and keep its cache with --data-dir',
  ),
  defineRejectedFlag('--otlp-traces-endpoint --enable-log-outputs', 'Use /metrics, the request log or --trace-file'),
];

export const VLLM_FLAGS: readonly ForeignFlag[] = [...TRANSLATED_FLAGS, ...REDUNDANT_FLAGS, ...REJECTED_FLAGS];
