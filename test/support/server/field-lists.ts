/** The accepted but ignored fields, keyed by the reason. A name with a dot matches the end of a field path. */
export const IGNORED_FIELDS = {
  openai: {
    'identifies, bills or routes the request': `
      user safety_identifier metadata store service_tier access_programs storage_routing request_id rid
      session_id custom_labels data_parallel_rank id_slot keep_alive kv_transfer_params ec_transfer_params`,
    'changes only speed or framing': `
      prediction cache_prompt n_cache_reuse backend_sampling stream_interval stream_reasoning sse_ping_interval
      stream_options stream_options.include_obfuscation t_max_prompt_ms prompt_cache_options prompt_cache_key prompt_cache_retention`,
    'requests statistics about the server': `
      verbose timings_per_token return_progress return_meta_info return_weight_versions return_cached_tokens_details
      return_spec_tokens_details`,
    'configures a feature that is rejected': `
      length_penalty truncation_side dynatemp_exponent dry_base dry_allowed_length dry_penalty_last_n
      dry_sequence_breakers xtc_threshold mirostat_tau mirostat_eta adaptive_decay reasoning_budget_message
      routed_experts_prompt_start routed_experts_start_len sampling_logprobs_mode return_flat_raw_top_logprobs_b64
      background_options media_io_kwargs mm_processor_kwargs mm_payload return_mm_kwargs images_config video_config
      max_dynamic_patch min_dynamic_patch use_audio_in_video`,
    'applies only to a context overflow, which is an error here': 'truncation n_keep n_discard',
    'configures a hosted tool': 'max_tool_calls image',
    'belongs to a kind of tool that is rejected':
      'tools[].custom tool_calls[].custom tool_choice.custom tool_choice.server_label',
    'configures the chat template, which a raw prompt does not use': 'chat_template_kwargs',
    'labels something, or repeats what is read elsewhere': `
      json_schema.name json_schema.description format.name format.description format.type format.syntax
      tool_calls[].type input[].phase input[].caller input[].async content[].annotations content[].logprobs summary[].type`,
    'requests behavior that is always on': `
      json_schema.strict format.strict reasoning.summary reasoning.generate_summary tools[].defer_loading tools[].async
      spaces_between_special_tokens`,
    "is a hint to the vendor's own models, and agents send it": 'verbosity text.verbosity',
  },
  anthropic: {
    'identifies, bills or routes the request': `
      metadata service_tier speed inference_geo billing_policy user_profile_id workspace_id betas fallbacks
      fallback_credit_token server_timeout_minutes`,
    'changes only speed or framing': 'tools[].eager_input_streaming thinking.display',
    'labels something, or repeats what is read elsewhere': `
      content[].caller content[].toolset_name source.media_type`,
    'permits citations, which a response need not have': '.citations',
    'only the vendor can check or decrypt it': 'content[].signature content[].data thinking.block_binding',
    'belongs to an attachment, which is omitted': 'source.url source.file_id',
    'requests behavior that is always on': 'tools[].defer_loading',
    "is a hint to the vendor's own models, and agents send it": 'thinking.budget_tokens',
  },
  gemini: {
    'stays in the SDK':
      'httpOptions abortSignal automaticFunctionCalling automaticContinuation tools[].tool tools[].callTool',
    'identifies, bills or routes the request':
      'serviceTier labels store cacheControl routingConfig modelSelectionConfig',
    'changes only speed or framing': 'functionCallingConfig.streamFunctionCallArguments',
    "configures the vendor's filters, of which there are none here": 'safetySettings enableEnhancedCivicAnswers',
    'belongs to an attachment, which is omitted': `
      fileData.fileUri .audioTranscription audioTimestamp .mediaResolution .mediaProcessing .videoMetadata .speechMetadata .documentMetadata
      .spreadsheetMetadata .audioMetadata .imageMetadata`,
    'configures the Live API':
      'functionDeclarations[].behavior functionResponse.scheduling functionResponse.willContinue',
    'is a hosted tool, or configures one': `
      tools[].retrieval tools[].googleMaps tools[].mcpServers tools[].codeExecution tools[].computerUse
      tools[].enterpriseWebSearch tools[].exaAiSearch tools[].googleSearch tools[].googleSearchRetrieval
      tools[].parallelAiSearch tools[].urlContext tools[].fileSearch toolConfig.retrievalConfig
      toolConfig.includeServerSideToolInvocations .executableCode .codeExecutionResult .toolCall .toolResponse`,
    'labels something': '.partMetadata',
  },
};

/** The top-level fields that other servers add to OpenAI's three generation routes, read from their request types. */
export const OTHER_SERVER_FIELDS = {
  'vLLM be2de711': `
    thinking_token_budget include_reasoning use_beam_search top_k min_p repetition_penalty watermarking length_penalty
    stop_token_ids include_stop_str_in_output ignore_eos min_tokens skip_special_tokens spaces_between_special_tokens
    truncate_prompt_tokens truncation_side prompt_logprobs logprob_token_ids allowed_token_ids bad_words echo
    add_generation_prompt continue_final_message add_special_tokens documents chat_template chat_template_kwargs
    media_io_kwargs mm_processor_kwargs structured_outputs priority request_id session_id return_tokens_as_token_ids
    return_token_ids return_weight_versions routed_experts_prompt_start return_token_offsets return_prompt_text
    mm_payload return_mm_kwargs cache_salt kv_transfer_params ec_transfer_params vllm_xargs repetition_detection
    stream_interval prompt_embeds enable_response_messages previous_input_messages`,
  'SGLang 4eb606b2': `
    return_hidden_states return_routed_experts routed_experts_start_len return_cached_tokens_details
    return_spec_tokens_details return_prompt_token_ids return_meta_info return_input_ids_in_sglext
    return_output_ids_in_sglext return_sampling_mask sampling_logprobs_mode return_flat_raw_output_top_logprobs
    return_flat_raw_top_logprobs_b64 task json_schema regex ebnf stop_regex no_stop_trim lora_path session_params
    separate_reasoning stream_reasoning max_dynamic_patch min_dynamic_patch use_audio_in_video images_config
    video_config custom_logit_processor custom_params watermark input_ids rid extra_key data_parallel_rank custom_labels`,
  'llama.cpp ca6e2e46': `
    verbose timings_per_token cache_prompt return_tokens return_progress sse_ping_interval n_predict n_indent n_keep
    n_discard n_cmpl n_cache_reuse t_max_prompt_ms t_max_predict_ms response_fields top_n_sigma xtc_probability
    xtc_threshold typical_p dynatemp_range dynatemp_exponent repeat_last_n repeat_penalty dry_multiplier dry_base
    dry_allowed_length dry_penalty_last_n dry_sequence_breakers mirostat mirostat_tau mirostat_eta adaptive_target
    adaptive_decay n_probs min_keep backend_sampling post_sampling_probs lora grammar grammar_lazy grammar_triggers
    reasoning_format preserved_tokens reasoning_control reasoning_budget_tokens thinking_budget_tokens
    reasoning_budget_message samplers id_slot`,
  Ollama: 'reasoning reasoning_effort think keep_alive _debug_render_only',
};
