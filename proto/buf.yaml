version: v2
lint:
  use:
    - STANDARD
    - COMMENT_MESSAGE
    - COMMENT_RPC
    - COMMENT_SERVICE
  # Other programs have fixed the names of these messages.
  ignore_only:
    RPC_REQUEST_STANDARD_NAME: [io/cloudevents]
    RPC_RESPONSE_STANDARD_NAME: [io/cloudevents]
breaking:
  use:
    - FILE
