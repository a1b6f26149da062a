import { SetupError } from '../common/errors.ts';

export const MERGE_ADAPTER_REMEDY =
  "Merge it into its base model with PEFT's merge_and_unload(), and save the result with save_pretrained()";

/** What a model has in place of a transformers checkpoint in safetensors, by file name. The first match applies. */
const OTHER_FORMATS: readonly [fileNamePattern: RegExp, explanation: string][] = [
  [
    /^pytorch_model(?:-\d+-of-\d+)?\.bin$/,
    'Its weights are pickled, and a pickle can run code. Convert them to safetensors: load the model with transformers and call save_pretrained()',
  ],
  [/^adapter_(?:config\.json|model\.)/, `It is a PEFT adapter. ${MERGE_ADAPTER_REMEDY}`],
  [/\.gguf$/, 'GGUF is not supported. Use the safetensors model that it was converted from, and --quantize'],
  [
    /^consolidated.*\.(?:safetensors|pth)$/,
    "It is in Mistral's or Meta's own format. Use the model's transformers release",
  ],
  [/^zero_to_fp32\.py$/, 'It is a DeepSpeed checkpoint. Consolidate it with zero_to_fp32.py --safe_serialization'],
  [
    /^pytorch_model_fsdp_\d+$|\.distcp$/,
    'It is a sharded FSDP checkpoint. Consolidate it with accelerate merge-weights',
  ],
  [/^checkpoint-\d+$/, "It is a trainer's output directory. Pass one of its checkpoint-N subdirectories"],
  [/\.onnx$/, 'ONNX weights are not supported. Use the safetensors model that they were exported from'],
];

/** The error for a `model` that lacks `missingFile`. If `fileNames` reveal the cause, it includes the remedy. */
export function createMissingFileError(model: string, missingFile: string, fileNames: Iterable<string>): SetupError {
  const names = [...fileNames];
  const format = OTHER_FORMATS.find(([pattern]) => names.some((name) => pattern.test(name)));
  // Many repositories have other formats beside the safetensors weights.
  const hasWeights = names.some((name) => /^model[.-].*safetensors$/.test(name));
  const explanation = hasWeights
    ? 'Copy it from the original model, or save the model and its tokenizer again with save_pretrained()'
    : (format?.[1] ?? 'It must be a transformers checkpoint in safetensors');
  return new SetupError(`${model} has no ${missingFile}. ${explanation}.`);
}
