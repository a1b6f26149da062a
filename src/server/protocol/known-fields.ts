import { defineUnsupportedFields, EMPTY_VALUES, type UnsupportedFields } from './unsupported-fields.ts';

// The top-level fields that change the output at OpenAI, Anthropic, vLLM, SGLang, llama.cpp or Ollama. A route rejects
// each one that it does not read, so a field that is sent to the wrong route is never silently ignored.

/** These change the prompt, and so the result of tokenizing or counting it. */
export const PROMPT_FIELDS: UnsupportedFields = {
  ...defineUnsupportedFields(`
    messages prompt input instructions system previous_response_id conversation previous_input_messages thread
    input_ids prompt_embeds suffix documents tools functions chat_template task personality
    add_special_tokens continue_final_message truncate_prompt_tokens context_management mcp_servers container
    reasoning reasoning_effort thinking`),
  ...defineUnsupportedFields('compaction web_search_options think enable_thinking', []),
  add_generation_prompt: [true],
};

const SAMPLING_FIELDS: UnsupportedFields = {
  ...defineUnsupportedFields('max_tokens max_completion_tokens max_output_tokens seed', []),
  ...defineUnsupportedFields('n n_cmpl typical_p tfs_z repetition_penalty repeat_penalty', [1]),
  ...defineUnsupportedFields('min_tokens min_p presence_penalty frequency_penalty', [0]),
  ...defineUnsupportedFields('dynatemp_range dry_multiplier xtc_probability mirostat n_indent', [0]),
  ...defineUnsupportedFields(
    'n_predict adaptive_target thinking_token_budget thinking_budget_tokens reasoning_budget_tokens',
    [-1],
  ),
  ...defineUnsupportedFields('top_n_sigma t_max_predict_ms', [-1, 0]),
  ...defineUnsupportedFields(`
    stop stop_sequences stop_token_ids stop_regex ignore_eos logit_bias allowed_token_ids bad_words
    use_beam_search samplers repetition_detection reasoning_control custom_logit_processor custom_params vllm_xargs
    watermark watermarking lora lora_path lora_request session_params`),
  min_keep: [0, 1],
  best_of: [1],
};

const CONSTRAINT_FIELDS: UnsupportedFields = {
  ...defineUnsupportedFields(`
    grammar grammar_lazy grammar_triggers regex ebnf structural_tag structured_outputs
    guided_regex guided_choice guided_grammar text output_config output_format moderation`),
  ...defineUnsupportedFields('json_schema guided_json', ['']),
  ...defineUnsupportedFields('tool_choice function_call', ['auto', 'none']),
  response_format: [{ type: 'text' }],
};

/** These change what the response contains. */
const RESPONSE_FIELDS: UnsupportedFields = {
  ...defineUnsupportedFields(`
    audio background echo logprobs prompt_logprobs logprob_token_ids post_sampling_probs response_fields
    include_stop_str_in_output no_stop_trim preserved_tokens enable_response_messages _debug_render_only
    return_tokens return_token_ids return_tokens_as_token_ids return_token_offsets return_prompt_text
    return_prompt_token_ids return_input_ids_in_sglext return_output_ids_in_sglext return_hidden_states
    return_routed_experts return_sampling_mask return_flat_raw_output_top_logprobs`),
  ...defineUnsupportedFields('top_logprobs n_probs', [0]),
  ...defineUnsupportedFields('skip_special_tokens separate_reasoning include_reasoning', [true]),
  reasoning_format: ['auto', 'deepseek'],
  modalities: [['text'], ...EMPTY_VALUES],
};

export const GENERATION_FIELDS: UnsupportedFields = {
  ...PROMPT_FIELDS,
  ...SAMPLING_FIELDS,
  ...CONSTRAINT_FIELDS,
  ...RESPONSE_FIELDS,
};
