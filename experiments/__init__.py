"""The experiments behind train.py's commands. They are here to be read, and none of their names is public.

Start with mazes.py. An experiment has Settings with presets, run() to get results, and describe() to print them.

    mazes           §5.1, Figures 4 and 5              learner      trains a network for each round
    chained_parity  §3, §4, App. B to D, Figure 3      encoders     how a network reads a view and a message
    chat            §5.2, Figures 7, 8 and 10          model_files  saves and reuses the networks
    show            Figure 12                          devices      GPUs and torchrun
    claims          ours: a verdict on each result     arms         the ways to hold a conversation, and their scores
    own_data        ours: calibrating a user's logs    maze_sets    the mazes to train, calibrate and score on
                                                       settings     how a setting is declared
                                                       runs         a run's folder and its results.json
                                                       printing     progress, tables and sentences
                                                       figures      the plots
                                                       world_table  the messages in every world of a small task
                                                       transcripts  what a log's columns mean
                                                       log_files    a log's text, as rows of cells
                                                       migrate      opens what earlier releases stored
"""
