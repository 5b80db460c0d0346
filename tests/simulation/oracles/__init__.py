"""The oracles. They know only what the store took in, what clients asked and were sent, and which effects ran."""
