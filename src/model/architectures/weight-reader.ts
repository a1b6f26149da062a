import { SetupError } from '../../common/errors.ts';
import type { Norm, Projection } from '../model-spec.ts';
import type { QuantizedModule } from '../quantization/quantized-module.ts';
import { createOnesVector, type RowSelection, selectRows, selectWeightRows } from '../weights/derived-tensors.ts';
import type { ElementType, RawTensor, StoredTensor } from '../weights/stored-tensor.ts';
import { resolveWeight, type TensorResolver } from './architecture.ts';

export type NormOptions = Pick<Norm, 'epsilon' | 'weightOffset'>;

/** Reads the tensors of one module of a Llama-like model. Their names start with `prefix`. */
export class WeightReader {
  private readonly resolveTensor: TensorResolver;
  private readonly normOptions: NormOptions;
  private readonly prefix: string;

  constructor(resolveTensor: TensorResolver, normOptions: NormOptions, prefix = '') {
    this.resolveTensor = resolveTensor;
    this.normOptions = normOptions;
    this.prefix = prefix;
  }

  getSubmodule(name: string): WeightReader {
    return new WeightReader(this.resolveTensor, this.normOptions, `${this.prefix}${name}.`);
  }

  hasTensor(name: string): boolean {
    return this.resolveTensor.has?.([this.getFullName(name)]) ?? false;
  }

  findQuantized(name: string): QuantizedModule | undefined {
    return this.resolveTensor.findQuantized?.([this.getFullName(name)]);
  }

  findRaw(name: string): RawTensor | undefined {
    return this.resolveTensor.findRaw?.([this.getFullName(name)]);
  }

  /** `readTensor` for any element type. */
  readRaw(name: string, type: ElementType, shape: readonly number[]): RawTensor {
    const tensor = this.findRaw(name);
    if (tensor?.type === type && String(tensor.shape) === String(shape)) return tensor;
    const actual = tensor ? `${tensor.type.toUpperCase()} [${tensor.shape}]` : 'missing';
    const fullName = tensor?.name ?? this.getFullName(name);
    throw new SetupError(`Tensor ${fullName} is ${actual}, but config.json requires ${type.toUpperCase()} [${shape}].`);
  }

  readTensor(name: string, shape: readonly number[]): StoredTensor {
    return this.resolveTensor([this.getFullName(name)], shape);
  }

  readProjection(name: string, outputSize: number, inputSize: number, hasBias = false): Projection {
    return {
      weight: resolveWeight(this.resolveTensor, [this.getFullName(`${name}.weight`)], [outputSize, inputSize]),
      bias: hasBias ? this.readTensor(`${name}.bias`, [outputSize]) : undefined,
    };
  }

  readNorm(name: string, size: number, overrides?: Partial<NormOptions>): Norm {
    return { kind: 'rms', ...this.normOptions, ...overrides, weight: this.readTensor(`${name}.weight`, [size]) };
  }

  createGainlessNorm(size: number): Norm {
    return { kind: 'rms', epsilon: this.normOptions.epsilon, weight: createOnesVector(size) };
  }

  /** The name that transformers saves. An MTP head is stored beside the model. */
  private getFullName(name: string): string {
    return `${this.prefix.startsWith('mtp.') ? '' : 'model.'}${this.prefix}${name}`;
  }
}

/** The part of a fused projection that computes the selected outputs. */
export function selectOutputs({ weight, bias }: Projection, outputs: RowSelection): Projection {
  return { weight: selectWeightRows(weight, outputs), bias: bias && selectRows(bias, outputs) };
}
