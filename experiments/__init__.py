"""The experiments behind train.py's commands. They are here to be read, and their names are not public.

Start with mazes.py. A command's script has run(), which takes its flags, and describe(), which gives the text to print.
Imports run one way.

    Script            Paper                  With
    mazes             §5.1, Figures 4, 5     maze_sets, maze_networks, maze_oracle
    chained_parity    §3, §4, Figure 3       theorems (App. B to D, exactly), figure3 (GPTs), parity_rows
    chat_models       §5.2                   chat_log (its transcripts), chat_cost (--dry-run)
    one_conversation  Figure 12              conversation, figure12
    sweep             ours: many biases
    own_data          ours: a user's logs    deployment (the rule for deploy.json), own_data_report
    claims            ours: verdicts         maze_claims (their rules), effects (paired intervals), verdicts

What they share:

    arms        the ways to hold a conversation     networks      the learner: a trained network for each round
    rows        the rows of results.json            training      how one network is trained
    tables      those rows as text                  saved_models  a trained network's file
    figures     those rows as pictures              devices       GPUs and several processes
    folders     the folder of a run                 cores         a piece of the work for each CPU core
    configs     a run's flags, as they are stored   memory        refusing sizes that cannot fit
    idle_flags  flags that do nothing in a run      randomness    one random stream for each purpose
    output      news on standard error
"""
