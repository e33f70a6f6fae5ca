# The paper's prompts on every row. Only a model with a 128K window fits them all.
items: official
protocol: official
