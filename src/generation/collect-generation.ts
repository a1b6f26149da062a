import type { ChoiceEvent, CollectedChoice, Generation, Usage } from './generation.ts';

/** Accumulates the event stream into complete choices, so that streaming and non-streaming responses cannot differ. */
export async function collectGeneration(generation: Generation): Promise<{ choices: CollectedChoice[]; usage: Usage }> {
  const choices = Array.from({ length: generation.choiceCount }, createCollectedChoice);
  let usage!: Usage;
  for await (const event of generation.events) {
    usage = event.usage;
    if (event.type !== 'started') accumulateEvent(choices[event.choiceIndex]!, event);
  }
  return { choices, usage };
}

export function createCollectedChoice(): CollectedChoice {
  return { text: '', reasoning: '', toolCalls: [], logprobs: [] };
}

export function accumulateEvent(choice: CollectedChoice, event: ChoiceEvent): void {
  switch (event.type) {
    case 'text':
      choice.text += event.text;
      for (const entry of event.logprobs) choice.logprobs.push(entry);
      break;
    case 'reasoning':
      choice.reasoning += event.text;
      break;
    case 'toolCall':
      choice.toolCalls.push({ id: event.id, name: event.name, argumentsJson: '' });
      break;
    case 'toolArguments':
      choice.toolCalls[event.callIndex]!.argumentsJson += event.json;
      break;
    case 'finished':
      choice.finish = event.finish;
  }
}
