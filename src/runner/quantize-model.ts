import type { DecoderLayer, DenseMlp, Expert, ModelSpec, Projection } from '../model/model-spec.ts';
import { getProjectionSize } from './graph/packed-weights.ts';
import { quantizeWeight } from './quantize-weight.ts';
import type { Quantization } from './runner-options.ts';

/**
 * Applies `--quantize` to the large projections of every layer and to the LM head. Weights that the checkpoint stores
 * quantized keep their values. Small projections whose errors matter most stay unquantized: routers, indexers,
 * hyper-connections, per-layer inputs, a shared expert's output gate and a Gated DeltaNet's per-head gates.
 */
export function quantizeModelSpec(spec: ModelSpec, quantization: Quantization): ModelSpec {
  function quantize(projection: Projection): Projection {
    const weight = quantizeWeight(projection, quantization);
    return weight === projection.weight ? projection : { weight, bias: projection.bias };
  }

  function quantizeMlp<Mlp extends DenseMlp | Expert>(mlp: Mlp): Mlp {
    return { ...mlp, gate: mlp.gate && quantize(mlp.gate), up: quantize(mlp.up), output: quantize(mlp.output) };
  }

  function quantizeMixer(mixer: DecoderLayer['mixer']): DecoderLayer['mixer'] {
    const output = quantize(mixer.output);
    if (mixer.kind === 'attention')
      return {
        ...mixer,
        qkv: mixer.qkv.map(quantize),
        outputGate: mixer.outputGate && quantize(mixer.outputGate),
        output,
      };
    const inputs = mixer.inputs.map((projection) =>
      getProjectionSize(projection).outputSize > 2 * mixer.valueHeadCount ? quantize(projection) : projection,
    );
    return { ...mixer, inputs, output };
  }

  function quantizeFeedForward(feedForward: DecoderLayer['feedForward']): DecoderLayer['feedForward'] {
    if (feedForward.kind === 'dense') return quantizeMlp(feedForward);
    const { experts, sharedExpert } = feedForward;
    return {
      ...feedForward,
      experts: experts.map(quantizeMlp),
      sharedExpert: sharedExpert && quantizeMlp(sharedExpert),
    };
  }

  function quantizeLayer<Layer extends DecoderLayer>(layer: Layer): Layer {
    return { ...layer, mixer: quantizeMixer(layer.mixer), feedForward: quantizeFeedForward(layer.feedForward) };
  }

  const { layers, mtpHead } = spec;
  return {
    ...spec,
    layers: layers.map(quantizeLayer),
    mtpHead: mtpHead && { ...mtpHead, layer: quantizeLayer(mtpHead.layer) },
    // The LM head's quantization error goes directly into the logits, so it always has the most accurate format.
    lmHead: quantizeWeight({ weight: spec.lmHead }, 'int8'),
  };
}
