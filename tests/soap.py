"""SOAP (Vyas et al., 2024, algorithm 3): Adam in the eigenbasis of Shampoo's preconditioner."""

import torch


class SOAP(torch.optim.Optimizer):
    def __init__(self, params, lr=3e-3, betas=(0.95, 0.95), eps=1e-8, frequency=10):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "frequency": frequency})

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            loss = closure()
        for group in self.param_groups:
            for param in group["params"]:
                self._update(param, self.state[param], group)
        return loss

    def _update(self, param, state, group):
        beta1, beta2 = group["betas"]
        grad = param.grad.view(len(param), -1)
        products = grad @ grad.T, grad.T @ grad
        if not state:  # the first gradient only gives the bases
            state["step"] = 0
            state["mean"], state["square"] = torch.zeros_like(grad), torch.zeros_like(grad)
            state["factors"] = [(1 - beta2) * product for product in products]
            state["bases"] = [torch.linalg.eigh(x)[1].flip(1) for x in state["factors"]]
            return
        state["step"] += 1
        step, (left, right) = state["step"], state["bases"]
        mean = state["mean"].lerp_(grad, 1 - beta1)
        square = state["square"].lerp_((left.T @ grad @ right).square(), 1 - beta2)
        direction = (left.T @ mean @ right) / (square.sqrt() + group["eps"])
        rate = group["lr"] * (1 - beta2**step) ** 0.5 / (1 - beta1**step)
        param.sub_((left @ direction @ right.T).view_as(param), alpha=rate)
        for factor, product in zip(state["factors"], products, strict=True):
            factor.lerp_(product, 1 - beta2)
        if step % group["frequency"] == 0:  # one round of power iteration
            pairs = zip(state["factors"], state["bases"], strict=True)
            state["bases"] = [torch.linalg.qr(factor @ basis)[0] for factor, basis in pairs]
