# Each entry's comment names what the scenario needs and toolgate does not advertise. Its only capability is `tools`.
server:
  - completion-complete # completions
  - prompts-list # prompts
  - prompts-get-simple # prompts
  - prompts-get-with-args # prompts
  - prompts-get-embedded-resource # prompts
  - prompts-get-with-image # prompts
  - input-required-result-non-tool-request # prompts
  - resources-list # resources
  - resources-read-text # resources
  - resources-read-binary # resources
  - resources-templates-read # resources
  - sep-2164-resource-not-found # resources

  # This scenario's checks of tools/list must pass.
  - caching:sep-2549-prompts-list-caching-hints # prompts
  - caching:sep-2549-resources-list-caching-hints # resources
  - caching:sep-2549-resources-templates-list-caching-hints # resources
