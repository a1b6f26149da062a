import type { CublasPlan, DenseGemmShape } from '../cuda/cublas-gemm.ts';
import type { FusedKernels } from '../cuda/fused-kernels.ts';
import type { KernelTarget } from '../cuda/kernel-module.ts';
import { VECTOR_WIDTH } from '../cuda/row-module.ts';
import { listSkinnyLaunches } from '../cuda/skinny-gemm-module.ts';
import type { CublasSelection } from './select-cublas-algorithms.ts';
import type { KernelSelection } from './select-kernels.ts';

/** cuBLASLt's algorithms, or the GEMM kernels for 16-bit weights. */
export type DenseGemm = CublasPlan | { readonly kernelSets: readonly FusedKernels[] };

export interface DenseGemmSelfTests {
  readonly gpu: KernelTarget['gpu'];
  selectCublasAlgorithms(shape: DenseGemmShape, skinnyKernels?: FusedKernels): CublasSelection;
  selectSkinnyKernels(type: DenseGemmShape['type']): KernelSelection;
  selectFallbackKernels(type: DenseGemmShape['type']): KernelSelection;
}

/** Selects a batch-invariant implementation for each shape of 16-bit GEMM, as the graph is built. */
export class DenseGemmSelector {
  private readonly selfTests: DenseGemmSelfTests;
  private readonly selections = new Map<string, DenseGemm | undefined>();
  private readonly failureNotes: string[] = [];
  private testedCount = 0;
  private testMs = 0;
  private skinny: KernelSelection | undefined;
  private skinnyShapeCount = 0;
  private fallback: KernelSelection | undefined;

  constructor(selfTests: DenseGemmSelfTests) {
    this.selfTests = selfTests;
  }

  /** The kernels that replace cuBLAS for some shape. */
  get fallbackKernels(): readonly FusedKernels[] {
    return this.fallback?.kernelSets ?? [];
  }

  /** Whether some shape has no batch-invariant implementation. */
  get usesProviderGemm(): boolean {
    return this.selections.values().some((gemm) => gemm === undefined);
  }

  get notes(): string[] {
    const passedCount = this.testedCount - this.failureNotes.length;
    const subject = `For ${passedCount} of ${this.testedCount} weight shapes, cuBLAS`;
    const passedNote = `${subject} passed the self-test for batch invariance in ${(this.testMs / 1000).toFixed(1)} s.`;
    const skinnyNote = `For ${this.skinnyShapeCount} weight shapes, the skinny GEMM kernels replace cuBLAS in small batches.`;
    return [
      ...(passedCount > 0 ? [passedNote] : []),
      ...(this.skinny?.notes ?? []),
      ...(this.skinny?.kernelSets ? [skinnyNote] : []),
      ...this.failureNotes,
      ...(this.fallback?.notes ?? []),
    ];
  }

  /** Undefined if no implementation is batch-invariant. */
  selectGemm(shape: DenseGemmShape): DenseGemm | undefined {
    return this.selections.getOrInsertComputed(JSON.stringify(shape), () => this.testShape(shape));
  }

  private selectFallback({ type, inputSize }: DenseGemmShape): DenseGemm | undefined {
    if (inputSize % VECTOR_WIDTH !== 0) return undefined;
    this.fallback ??= this.selfTests.selectFallbackKernels(type);
    const { kernelSets } = this.fallback;
    return kernelSets && { kernelSets };
  }

  private selectSkinnyKernels(shape: DenseGemmShape): FusedKernels | undefined {
    if (listSkinnyLaunches(shape, this.selfTests.gpu).length === 0) return undefined;
    this.skinny ??= this.selfTests.selectSkinnyKernels(shape.type);
    return this.skinny.kernelSets?.[0];
  }

  private testShape(shape: DenseGemmShape): DenseGemm | undefined {
    const { inputSize, outputSize } = shape;
    // For one output, as in a shared expert's gate, cuBLAS rejects a large batch's algorithms at small row counts.
    if (outputSize === 1) return this.selectFallback(shape);
    const skinnyKernels = this.selectSkinnyKernels(shape);
    const startMs = performance.now();
    const selection = this.selfTests.selectCublasAlgorithms(shape, skinnyKernels);
    this.testMs += performance.now() - startMs;
    this.testedCount++;
    if ('ranges' in selection) {
      if (selection.skinnyLaunches.length > 0) this.skinnyShapeCount++;
      return selection;
    }
    const fallback = this.selectFallback(shape);
    const subject = `For ${outputSize} x ${inputSize} weights, cuBLAS failed the self-test`;
    this.failureNotes.push(`${subject}: ${selection.failure}.${fallback ? ' The GEMM kernels replace it.' : ''}`);
    return fallback;
  }
}
