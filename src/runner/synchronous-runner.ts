import type { ModelRunnerInput, Runner, SamplerOutput } from './runner.ts';
import type { HostLogits } from './sampling/host-logits.ts';
import { HostSampler } from './sampling/host-sampler.ts';

/** A model whose forward pass blocks the caller and leaves its logits in host memory. */
export interface SynchronousModel extends Pick<Runner, 'limits' | 'transfer' | 'readDraftTokens' | 'close'> {
  /** `input` may have no sequences. */
  run(input: ModelRunnerInput): HostLogits;
}

/** Runs each step of `model` within `submit`, and samples on the host. */
export function createSynchronousRunner<Model extends SynchronousModel>(
  model: Model,
): Runner & { readonly model: Model } {
  const sampler = new HostSampler(model.limits.vocabularySize);
  let logits: HostLogits;
  let output: SamplerOutput;
  return {
    model,
    limits: model.limits,
    transfer: model.transfer,
    submit(input) {
      logits = model.run(input);
    },
    isBusy: () => false,
    readDraftTokens: model.readDraftTokens?.bind(model),
    sample(requests) {
      output = sampler.sample(logits, requests);
    },
    collect: () => output,
    copyPages: (pageCopies) => void model.run({ pageCopies, sequences: [] }),
    readLogits: (row) => logits.readLogits(row),
    close: () => model.close(),
  };
}
