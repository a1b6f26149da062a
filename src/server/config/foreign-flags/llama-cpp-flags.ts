// The common flags of `llama-server` and `ollama run`. All are rejected, since those command lines name GGUF files.
import { defineRejectedFlag, type ForeignFlag } from './foreign-flag.ts';
import { LORA_ADVICE, ONE_GPU_ADVICE, PROXY_ADVICE, TEXT_ONLY_ADVICE } from './vllm-flags.ts';

export const LLAMA_CPP_FLAGS: readonly ForeignFlag[] = [
  defineRejectedFlag(
    '-m -hf -hfr --hf-repo -hff --hf-file -mu --model-url',
    'GGUF files are not read. Pass the Hub id or directory of the safetensors checkpoint, and --quantize int8 or int4',
  ),
  defineRejectedFlag('-c --ctx-size', 'Use --max-model-len for one request, and --kv-tokens for the whole KV cache'),
  defineRejectedFlag('-np --parallel', 'Requests share one KV cache and need no slots. --max-num-seqs limits them'),
  defineRejectedFlag('-b --batch-size -ub --ubatch-size', 'Use --step-tokens'),
  defineRejectedFlag(
    '-ngl --gpu-layers --n-gpu-layers -dev -ot --override-tensor -cmoe --cpu-moe -ncmoe --n-cpu-moe -fit --fit',
    'All layers run on one device, by default a GPU if there is one. Omit the flag, or use --device',
  ),
  defineRejectedFlag('-sm --split-mode -ts --tensor-split -mg --main-gpu --rpc', ONE_GPU_ADVICE),
  defineRejectedFlag('-t -tb --threads-batch', 'Use --threads'),
  defineRejectedFlag('-a --alias', 'Use --served-model-name'),
  defineRejectedFlag('-s', 'Use --seed'),
  defineRejectedFlag('-ctk --cache-type-k -ctv --cache-type-v', 'Use --kv-dtype fp8 or int8'),
  defineRejectedFlag(
    '--jinja -fa --flash-attn -cb --cont-batching -kvu --kv-unified --cache-prompt --metrics --ui --webui',
    'This is always on. Omit the flag',
  ),
  defineRejectedFlag('--cache-reuse', 'Prefixes are always reused, and KV is never shifted. Omit the flag'),
  defineRejectedFlag('--no-cache-prompt', 'Use --no-prefix-cache'),
  defineRejectedFlag('-cram --cache-ram', 'Use --host-cache'),
  defineRejectedFlag('--slot-save-path -cdisk --cache-disk', 'Use --data-dir'),
  defineRejectedFlag('--mlock --no-mmap -lm --load-mode', 'Weights are always read into memory. Omit the flag'),
  defineRejectedFlag(
    '--context-shift --keep',
    'A prompt that exceeds the context is an error. Shorten it in the client',
  ),
  defineRejectedFlag(
    `--temp --temperature --top-k --top-p --min-p --repeat-penalty --presence-penalty --frequency-penalty
     -n --predict --n-predict`,
    `Set it in the request, or use --override-generation-config, as in '{"temperature": 0.6, "max_new_tokens": 512}'`,
  ),
  defineRejectedFlag('--grammar --grammar-file -j --json-schema', 'Send grammar or json_schema in the request'),
  defineRejectedFlag('--rope-scale --rope-freq-* --yarn-* --override-kv', 'Use --hf-overrides'),
  defineRejectedFlag('--chat-template-file', 'Use --chat-template'),
  defineRejectedFlag(
    '--chat-template-kwargs -rea --reasoning --reasoning-effort --reasoning-budget',
    `Use --default-chat-template-kwargs, as in '{"enable_thinking": false}'`,
  ),
  defineRejectedFlag('--reasoning-format', 'Reasoning is always returned apart from the content. Omit the flag'),
  defineRejectedFlag(
    '-md --model-draft -hfd --draft*',
    'Speculative decoding is on and needs no draft model. Omit the flag',
  ),
  defineRejectedFlag('-mm --mmproj*', `${TEXT_ONLY_ADVICE}. Omit the flag`),
  defineRejectedFlag('--lora', LORA_ADVICE),
  defineRejectedFlag('--embedding --pooling --rerank --reranking', '--embeddings adds a small embedding model'),
  defineRejectedFlag('--api-key-file', 'Use --api-keys, whose file has tenant:key lines'),
  defineRejectedFlag('--cors-*', 'Use --allowed-origins'),
  defineRejectedFlag('--api-prefix', PROXY_ADVICE),
  defineRejectedFlag('--offline', 'Set HF_HUB_OFFLINE=1'),
  defineRejectedFlag('--log-disable', 'Use --no-request-log'),
  defineRejectedFlag('--models-*', 'A server has one model. Start one for each'),
];

export const OLLAMA_FLAGS: readonly ForeignFlag[] = [
  defineRejectedFlag('--keepalive', 'The model stays loaded. Omit the flag'),
  defineRejectedFlag('--format', 'Send format in the request'),
  defineRejectedFlag('--think --hidethinking', 'Send think in the request, or use --default-chat-template-kwargs'),
  defineRejectedFlag('--verbose', 'Each request is logged with its timings. Omit the flag'),
];
