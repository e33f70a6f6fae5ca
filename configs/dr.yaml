# The deep research domain.
tasks: [dr]
