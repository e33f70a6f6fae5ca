# Beside the scanner's own rules, which know keys by their issuer.
rules:
  - id: aptbench.assigned
    name: A value under a name that says it is secret
    pattern: '(?i)(?:secret|token|passw(?:or)?d|api[_-]?key|access[_-]?key|private[_-]?key)["'']?[ \t]{0,3}[:= ][ \t]{0,3}["'']?([a-z0-9_+/~!@#%^*=-]{12,256})'
    confidence: medium
    min_entropy: 3.0
    pattern_requirements: {min_digits: 1}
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
