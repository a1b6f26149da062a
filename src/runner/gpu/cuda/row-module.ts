import { ACTIVATIONS } from '../../../native/addon.ts';
import type { KernelLaunch, KernelModule, KernelTarget } from './kernel-module.ts';
import { getNormLaunches, NORM_DEFINES } from './norm-launches.ts';

/** Elements per thread in the elementwise kernels. */
export const VECTOR_WIDTH = 8;

export interface RowSpec extends KernelTarget {
  readonly kind: 'row';
}

export function getGatedActivationLaunches(outputSize: number): readonly KernelLaunch[] {
  return [{ name: 'activationAndMul', threadsPerBlock: 128, threadsPerRow: outputSize / VECTOR_WIDTH }];
}

/** The launches and scalars that compute `tanh(logit * scale / softCap) * softCap`. */
export function describeSoftCap(vocabularySize: number, scale: number, softCap: number) {
  return {
    launches: [
      { name: 'softCapLogits', threadsPerBlock: 256, threadsPerRow: Math.ceil(vocabularySize / VECTOR_WIDTH) },
    ],
    intArgument: new Int32Array(Float32Array.of(softCap).buffer)[0]!,
    floatArgument: scale / softCap,
  };
}

/** The kernels that process each row on its own. They do not depend on the model. */
export class RowModule implements KernelModule {
  readonly spec: RowSpec;
  readonly title = 'The activation and norm kernels';
  readonly files = ['activation', 'norm', 'soft-cap'];
  readonly defines = { SILU: ACTIVATIONS.silu, VECTOR_WIDTH, ...NORM_DEFINES };
  readonly launches = [
    ...getGatedActivationLaunches(VECTOR_WIDTH),
    ...describeSoftCap(1, 1, 1).launches,
    ...[false, true].flatMap((hasResidual) => getNormLaunches(VECTOR_WIDTH, hasResidual)),
  ];

  constructor(spec: RowSpec) {
    this.spec = spec;
  }
}
