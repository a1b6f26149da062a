import { SetupError } from '../common/errors.ts';
import type { TensorResolver } from './architectures/architecture.ts';
import { MERGE_ADAPTER_REMEDY } from './missing-files.ts';
import type { Quantization } from './quantization/quantization.ts';
import { listFieldNames, QuantizedModule, VALUE_FIELDS } from './quantization/quantized-module.ts';
import { copyTensorPrefix, indexTensors, normalizeTensorName } from './tensor-names.ts';
import { FLOAT_BYTES } from './weights/float-types.ts';
import { type FileTensor, openSafetensors } from './weights/safetensors.ts';
import type { RawTensor, StoredTensor } from './weights/stored-tensor.ts';

const ADAPTER_TENSOR_PATTERN = /\.(?:lora_(?:embedding_)?[AB]|modules_to_save)\.|\.base_layer\./;

const isFloatTensor = (tensor: FileTensor): tensor is StoredTensor => 'type' in tensor && tensor.type in FLOAT_BYTES;

const getDtype = (tensor: FileTensor) => ('type' in tensor ? tensor.type.toUpperCase() : tensor.unsupportedType);

/** Resolves names to the tensors of the checkpoint in `directory`. */
export function createTensorResolver(
  directory: string,
  quantization?: Quantization,
): Required<TensorResolver> & TensorResolver & { listUnusedNames(): string[] } {
  const storedTensors = openSafetensors(directory);
  const tensors = indexTensors(storedTensors.values());
  const requestedNames = new Set<string>();
  const checkpoint = quantization && { directory, quantization, inputOrders: new Map() };
  const createError = (message: string) => new SetupError(`${directory}: ${message}.`);
  const adapterTensor = tensors.values().find(({ name }) => ADAPTER_TENSOR_PATTERN.test(name));
  if (adapterTensor)
    throw createError(`tensor ${adapterTensor.name} is part of a PEFT adapter. ${MERGE_ADAPTER_REMEDY}`);

  function findTensor(names: readonly string[]): FileTensor | undefined {
    for (const name of names) {
      const normalizedName = normalizeTensorName(name);
      // The exact name takes precedence, so that a top-level `norm.weight` cannot replace `model.norm.weight`.
      const tensor = storedTensors.get(name) ?? tensors.get(normalizedName);
      if (!tensor) continue;
      requestedNames.add(normalizedName);
      return tensor;
    }
    return undefined;
  }

  /** Returns the first of `names` that exists, and the tensor with its values, which may have another name. */
  function findValues(names: readonly string[]): { name: string; values: FileTensor } | undefined {
    for (const name of names) {
      const values = findTensor(VALUE_FIELDS.flatMap((field) => listFieldNames(name, field)));
      if (values) return { name: copyTensorPrefix(values.name, name), values };
    }
    return undefined;
  }

  function findRaw(names: readonly string[]): RawTensor | undefined {
    const tensor = findTensor(names);
    if (!tensor || 'type' in tensor) return tensor;
    throw createError(`tensor ${tensor.name} is ${tensor.unsupportedType}, which is not supported`);
  }

  function findQuantized(names: readonly string[]): QuantizedModule | undefined {
    const found = checkpoint && findValues(names);
    if (!found) return undefined;
    const { name, values } = found;
    const module = new QuantizedModule(name, (field) => findRaw(listFieldNames(name, field)), checkpoint);
    // Floats that have scales are not the weight's values, so they must fail the module's type check.
    const isPlain = isFloatTensor(values) && !['weight_scale', 'weight_scale_inv', 'scales'].some(module.find);
    return isPlain ? undefined : module;
  }

  function resolveTensor(names: readonly string[], shape: readonly number[]): StoredTensor {
    const tensor = findValues(names)?.values;
    if (!tensor) throw new SetupError(`${directory} has no tensor ${names[0]}, which config.json requires.`);
    if (!isFloatTensor(tensor)) {
      const rule = checkpoint
        ? 'are supported for it: only linear layers and experts can be quantized'
        : 'are supported without a quantization_config';
      throw createError(`tensor ${tensor.name} is ${getDtype(tensor)}. Only BF16, F16 and F32 ${rule}`);
    }
    if (String(tensor.shape) !== String(shape))
      throw createError(`tensor ${tensor.name} has shape [${tensor.shape}], but config.json requires [${shape}]`);
    return tensor;
  }

  const has = (names: readonly string[]) => findValues(names) !== undefined;
  const listUnusedNames = () => [...tensors].flatMap(([key, { name }]) => (requestedNames.has(key) ? [] : name));
  return Object.assign(resolveTensor, { has, findRaw, findQuantized, listUnusedNames });
}
