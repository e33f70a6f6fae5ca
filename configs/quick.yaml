# A frequent, cheap look: a fixed sample of every task that fits.
limit: 32
