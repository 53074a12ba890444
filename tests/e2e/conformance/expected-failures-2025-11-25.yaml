# Each entry's comment names what the scenario needs and toolgate does not advertise. Its only capability is `tools`.
server:
  - completion-complete # completions
  - logging-set-level # logging
  - tools-call-with-logging # logging
  - prompts-list # prompts
  - prompts-get-simple # prompts
  - prompts-get-with-args # prompts
  - prompts-get-embedded-resource # prompts
  - prompts-get-with-image # prompts
  - resources-list # resources
  - resources-read-text # resources
  - resources-read-binary # resources
  - resources-templates-read # resources
  - resources-subscribe # resources
  - resources-unsubscribe # resources

  # Client capabilities. In this revision they need a session, so toolgate declares none upstream for a legacy caller.
  - tools-call-sampling # sampling
  - tools-call-elicitation # elicitation
  - elicitation-sep1034-defaults # elicitation
  - elicitation-sep1330-enums # elicitation

  # A warning that there is no Mcp-Session-Id, which is optional. conformance.test.mjs opens the streams without one.
  - server-sse-multiple-streams:server-sse-multiple-streams-session # sessions
