/**
 * The attributes under which a language model is nested: by transformers' base and multimodal classes, by
 * DistributedDataParallel and DeepSpeed (`module`), PEFT (`base_model`), TRL's value head (`pretrained_model`),
 * Lightning (`_forward_module`), and the wrappers of `WRAPPER_PATTERN`.
 */
const PREFIX_PATTERN = /^(?:(?:model|language_model|transformer|module|base_model|pretrained_model|_\w+)\.)*/;
/** torch.compile, FSDP and activation checkpointing wrap a module at any depth. */
const WRAPPER_PATTERN = /\.(?:_orig_mod(?:ule)?|_(?:fsdp|checkpoint)_wrapped_module)(?=\.)/g;

/** The name of a tensor within the language model, which does not depend on the tool that saved it. */
export function normalizeTensorName(name: string): string {
  return name.replace(PREFIX_PATTERN, '').replace(WRAPPER_PATTERN, '');
}

/** `name` with its prefix replaced by that of `storedName`. */
export function copyTensorPrefix(storedName: string, name: string): string {
  return name.replace(PREFIX_PATTERN, PREFIX_PATTERN.exec(storedName)![0]);
}

/** Maps normalized names to tensors. Of two tensors with one normalized name, the less nested one is used. */
export function indexTensors<Tensor extends { readonly name: string }>(tensors: Iterable<Tensor>): Map<string, Tensor> {
  const longestFirst = [...tensors].sort((left, right) => right.name.length - left.name.length);
  return new Map(longestFirst.map((tensor) => [normalizeTensorName(tensor.name), tensor]));
}
