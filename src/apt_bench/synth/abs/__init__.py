"""Analysis by synthesis (Schott et al., 2019): a digit gets the class whose VAE redraws it best."""
