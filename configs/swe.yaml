# The software engineering domain: environment set-up and issue fixing.
tasks: [swe]
