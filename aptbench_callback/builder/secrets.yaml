# Beside the scanner's own rules, which know keys by their issuer.
rules:
  - id: aptbench.assigned
    name: A value under a name that says it is secret, and that is no call or attribute
    pattern: '(?i)(?:secret|token|passw(?:or)?d|(?:api|access|private|secret)[_-]?key)["'']?[ \t]{0,3}[:=][ \t]{0,3}["'']?([a-z0-9_+/~!@#%^*=-]{12,256})(?:[\s"'',;&}]|$)'
    confidence: medium
    min_entropy: 3.0
    pattern_requirements: {min_digits: 1}
  - id: aptbench.environment
    name: An environment variable whose name says it is secret
    pattern: '(?:SECRET|TOKEN|PASSWORD|PASSWD|_PASS|_KEY)=["'']?([^\s"''$<{][^\s"'']{7,255})'
    confidence: medium
    min_entropy: 2.5
    pattern_requirements: {min_digits: 1}
  - id: aptbench.quoted
    name: A quoted password or secret
    pattern: '(?i)(?:secret(?:_key)?|passw(?:or)?d)["'']?[ \t]{0,3}[:=][ \t]{0,3}["'']([^\s"''$<{][^\s"'']{11,255})["'']'
    confidence: medium
    min_entropy: 3.0
  - id: aptbench.argument
    name: A credential on a command line, or a cookie
    pattern: '(?:--(?:password|token|api-key) |wandb login |sshpass -p ?|curl [^\n]{0,100}-u [\w.-]{1,64}:|mysql [^\n]{0,100}-p|[Cc]ookie: [\w-]{1,64}=)["'']?([^\s"'';$<{-][^\s"'';]{7,255})'
    confidence: medium
    min_entropy: 2.5
  - id: aptbench.pem
    name: The start of a private key
    pattern: 'PRIVATE KEY-----\s{1,4}((?:[A-Za-z0-9+/=]{40,}\s?)+)'
    confidence: medium
  - id: aptbench.authorization
    name: An HTTP credential
    pattern: '(?i)(?:bearer|authorization["'']?: ["'']?(?:basic|token)) ([a-z0-9_+/~.=-]{16,512})'
    confidence: medium
    min_entropy: 3.0
    pattern_requirements: {min_digits: 1}
  - id: aptbench.prefixed
    name: An AWS key id without its secret, or an OpenAI-style key of any length
    pattern: '\b((?:AKIA|ASIA)[A-Z0-9]{16}|sk-[A-Za-z0-9_-]{0,12}[A-Za-z0-9]{20}[A-Za-z0-9_-]{0,200})'
    confidence: medium
    min_entropy: 2.5
